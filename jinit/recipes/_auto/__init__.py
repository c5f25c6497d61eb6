"""An initialization for any model, chosen layer by layer from its computation.

Each module builds on those before it:

- `functions` works out what an activation does to a signal's size.
- `parts` finds each parameter in the computation, and what the author set on purpose.
- `stacks` finds kernels that follow one another directly.
- `targets` says which size each layer's output should have.
- `sizes` follows the signal's size through the model.
- `choices` is the recipe: it turns those sizes into schemes, some from `kernels`.
"""
