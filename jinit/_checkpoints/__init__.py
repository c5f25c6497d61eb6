"""Where copied values come from: another tree, or a file of named tensors.

Both are opened as a `Checkpoint`, the *source*. `matching` pairs its tensors with the
leaves of our model by name. `binding` and `converting` give each tensor the axes of its
leaf, and `resizing` the sizes. `leftovers` reports all that doesn't fit in one error.
These steps read only headers: the values are read last, by `loading`.
"""
