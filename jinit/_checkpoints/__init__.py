"""Where copied values come from: another tree, or a file of named tensors.

Both are a `Checkpoint`. `matching` pairs its names with our leaves, `binding` and
`converting` give each tensor its leaf's axes, and `adapting` its sizes. Whatever
doesn't fit ends up in one error, which `leftovers` writes. All of that reads only
headers.
"""
