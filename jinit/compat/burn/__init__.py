"""The initializers of Burn, and the JSON form in which Burn saves them."""

from jinit.compat.burn._json import from_json, to_json
from jinit.compat.burn._presets import (
    constant,
    kaiming_normal,
    kaiming_uniform,
    normal,
    ones,
    uniform,
    xavier_normal,
    xavier_uniform,
    zeros,
)

__all__ = [
    "constant",
    "from_json",
    "kaiming_normal",
    "kaiming_uniform",
    "normal",
    "ones",
    "to_json",
    "uniform",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
]
