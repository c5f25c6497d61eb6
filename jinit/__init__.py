"""Weight initialization for JAX and Flax."""

from jinit import compat, recipes
from jinit._apply.init import init
from jinit._apply.plan import Plan, plan, reinit
from jinit._checkpoints.checkpoint import checkpoint
from jinit._checkpoints.copying import copy_from
from jinit._config.files import load_rules, save_rules
from jinit._config.schemes import from_config, to_config
from jinit._core.axes import fans
from jinit._core.scheme import Action, Initializer, Scheme
from jinit._diagnostics.activity import activity
from jinit._diagnostics.coord_check import coord_check
from jinit._diagnostics.criticality import critical_point
from jinit._diagnostics.diagnose import diagnose
from jinit._diagnostics.lsuv import lsuv
from jinit._diagnostics.report import Report, compare
from jinit._frameworks.for_haiku import for_haiku
from jinit._model.describe import describe
from jinit._params.param import Param
from jinit._port.port import port
from jinit._port.result import Port
from jinit._rules.actions import blend, keep, per_param
from jinit._rules.masking import masked
from jinit._rules.rules import Rule
from jinit._rules.selectors import Selector, where
from jinit._schemes.basic import (
    constant,
    normal,
    ones,
    truncated_normal,
    uniform,
    zeros,
)
from jinit._schemes.combinators import blocks, scaled, with_rows
from jinit._schemes.foreign import scheme
from jinit._schemes.gains import gain
from jinit._schemes.orthogonal import delta_orthogonal, orthogonal
from jinit._schemes.presets import (
    glorot_normal,
    glorot_uniform,
    he_normal,
    he_uniform,
    kaiming_normal,
    kaiming_uniform,
    lecun_normal,
    lecun_uniform,
    ones_init,
    xavier_normal,
    xavier_uniform,
    zeros_init,
)
from jinit._schemes.scaling import variance_scaling
from jinit._schemes.structured import bilinear, identity, positive_unitball, sparse

__version__ = "0.1.0"

__all__ = [
    "Action",
    "Initializer",
    "Param",
    "Plan",
    "Port",
    "Report",
    "Rule",
    "Scheme",
    "Selector",
    "activity",
    "bilinear",
    "blend",
    "blocks",
    "checkpoint",
    "compare",
    "compat",
    "constant",
    "coord_check",
    "copy_from",
    "critical_point",
    "delta_orthogonal",
    "describe",
    "diagnose",
    "fans",
    "for_haiku",
    "from_config",
    "gain",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "identity",
    "init",
    "kaiming_normal",
    "kaiming_uniform",
    "keep",
    "lecun_normal",
    "lecun_uniform",
    "load_rules",
    "lsuv",
    "masked",
    "normal",
    "ones",
    "ones_init",
    "orthogonal",
    "per_param",
    "plan",
    "port",
    "positive_unitball",
    "recipes",
    "reinit",
    "save_rules",
    "scaled",
    "scheme",
    "sparse",
    "to_config",
    "truncated_normal",
    "uniform",
    "variance_scaling",
    "where",
    "with_rows",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
    "zeros_init",
]
