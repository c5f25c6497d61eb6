"""Whole-model initializations, as lists of optional fallback rules over roles.

Put your own rules before them. A parameter that a recipe has no rule for stays.
"""

from jinit.recipes._auto.choices import auto
from jinit.recipes._espnet import espnet
from jinit.recipes._frameworks import forget_bias, keras_default, torch_default
from jinit.recipes._models import bert, fixup, gpt2, llama, ppo, resnet, siren, t5, vit
from jinit.recipes._mup.multipliers import mup_multipliers
from jinit.recipes._mup.weights import mup
from jinit.recipes._recycle import recycle

__all__ = [
    "auto",
    "bert",
    "espnet",
    "fixup",
    "forget_bias",
    "gpt2",
    "keras_default",
    "llama",
    "mup",
    "mup_multipliers",
    "ppo",
    "recycle",
    "resnet",
    "siren",
    "t5",
    "torch_default",
    "vit",
]
