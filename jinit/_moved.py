"""The old homes of classes, which released pickles still name."""

import sys
import types

from jinit._params import param, spec
from jinit._rules import actions, rules, selectors

_MOVED: dict[str, dict[str, object]] = {
    "jinit._layers.param": vars(param),
    "jinit._layers.spec": vars(spec),
    "jinit._tree.actions": vars(actions),
    "jinit._tree.rules": vars(rules),
    "jinit._tree.selectors": vars(selectors),
}

for _name, _contents in _MOVED.items():
    for _each in (_name.rpartition(".")[0], _name):
        sys.modules.setdefault(_each, types.ModuleType(_each))
    vars(sys.modules[_name]).update(
        {name: value for name, value in _contents.items() if name[:2] != "__"}
    )
