"""The old homes of classes, which released pickles still name."""

import sys
import types
from typing import Any

from jinit._checkpoints.copying import CopyFrom
from jinit._checkpoints.trees import TreeSource
from jinit._core.scheme import Action
from jinit._frameworks.for_haiku import ForHaiku
from jinit._params import param, spec
from jinit._rules import actions, rules, selectors
from jinit._schemes import foreign
from jinit.recipes import _frameworks, _models, _mup, _mup_multipliers, _recipe

_MOVED: dict[str, dict[str, object]] = {
    "jinit._layers.param": vars(param),
    "jinit._layers.spec": vars(spec),
    foreign.__name__: {"_ForHaiku": ForHaiku},
    "jinit._tree.actions": vars(actions),
    "jinit._tree.copying": {},
    "jinit._tree.rules": vars(rules),
    "jinit._tree.selectors": vars(selectors),
}

for _name, _contents in _MOVED.items():
    for _each in (_name.rpartition(".")[0], _name):
        sys.modules.setdefault(_each, types.ModuleType(_each))
    vars(sys.modules[_name]).update(
        {name: value for name, value in _contents.items() if name[:2] != "__"}
    )


class _Formula(Action):
    """Loads as the `PerParam` that it now is."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["function"] is vars(_mup)["_lecun"]:
            base, at_base_width = state["arguments"]
            state |= {"survey": base, "arguments": (at_base_width,)}
        vars(self).update(state)
        object.__setattr__(self, "__class__", actions.PerParam)


class _CopyFrom(Action):
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(source=TreeSource(state.pop("arrays")), **state)
        object.__setattr__(self, "__class__", CopyFrom)


class _ByDepth:
    def __new__(cls) -> Any:
        return _models.BY_DEPTH


vars(sys.modules["jinit._tree.copying"]).update(CopyFrom=_CopyFrom)
vars(_recipe).update(Formula=_Formula, Origin=rules.Origin)
vars(_models).update(_ByDepth=_ByDepth)
vars(_frameworks).update(_effective_forget_bias=actions.effective)
vars(_mup).update(Multipliers=_mup_multipliers.Multipliers)
