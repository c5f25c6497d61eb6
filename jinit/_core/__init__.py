"""Axes and fans, the initializer type, sampling, keys and errors."""
