"""Axes and fans, `Scheme`, and the `Draw` that it resolves to."""
