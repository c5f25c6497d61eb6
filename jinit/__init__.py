"""Weight initialization for JAX and Flax."""

from jinit import compat, recipes
from jinit._config.files import load_rules, save_rules
from jinit._config.schemes import from_config, to_config
from jinit._core.axes import fans
from jinit._core.scheme import Initializer
from jinit._diagnostics.criticality import critical_point
from jinit._diagnostics.diagnose import diagnose
from jinit._diagnostics.lsuv import lsuv
from jinit._diagnostics.report import Report, compare
from jinit._layers.param import Param
from jinit._layers.tracing import describe
from jinit._schemes.basic import (
    constant,
    normal,
    ones,
    truncated_normal,
    uniform,
    zeros,
)
from jinit._schemes.combinators import blocks, scaled, with_rows
from jinit._schemes.foreign import for_haiku, scheme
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
    xavier_normal,
    xavier_uniform,
)
from jinit._schemes.scaling import variance_scaling
from jinit._schemes.structured import bilinear, identity, positive_unitball, sparse
from jinit._tree.actions import blend, keep, per_param
from jinit._tree.copying import copy_from
from jinit._tree.init import init
from jinit._tree.plan import Plan, plan, reinit
from jinit._tree.rules import Rule
from jinit._tree.selectors import where

__all__ = [
    "Initializer",
    "Param",
    "Plan",
    "Report",
    "Rule",
    "bilinear",
    "blend",
    "blocks",
    "compare",
    "compat",
    "constant",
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
    "normal",
    "ones",
    "orthogonal",
    "per_param",
    "plan",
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
]
