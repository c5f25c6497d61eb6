"""`port`: a PyTorch model's weights into a JAX model, by running both.

In this package "ours" means the JAX model's, and "theirs" the PyTorch reference's.

Both forward passes become graphs of one form (`graph`, `jax_graph`, `torch_graph`), in
which `layers` finds how each weight is used. `search` walks ours in running order. It
tries the `candidates` for each weight until the next layer's input agrees with one that
the reference had. If none does, `causes` says why. The result is a `TensorFormula` for
each leaf, from which come the tree, the `options` and the way back to PyTorch.
"""
