"""A start for any model, chosen layer by layer from its computation."""

from jinit.recipes._auto.choices import auto

__all__ = ["auto"]
