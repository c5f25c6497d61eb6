"""Other schemes under well-known names, such as Glorot's, He's and LeCun's.

Each name is written out, because editors read signatures and docstrings from source.
"""

from jinit._schemes.presets.glorot import (
    glorot_normal,
    glorot_uniform,
    xavier_normal,
    xavier_uniform,
)
from jinit._schemes.presets.he import (
    he_normal,
    he_uniform,
    kaiming_normal,
    kaiming_uniform,
)
from jinit._schemes.presets.lecun import lecun_normal, lecun_uniform

__all__ = [
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "kaiming_normal",
    "kaiming_uniform",
    "lecun_normal",
    "lecun_uniform",
    "xavier_normal",
    "xavier_uniform",
]
