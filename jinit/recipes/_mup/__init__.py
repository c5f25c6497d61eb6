"""The maximal-update parametrization, muP (Yang et al., 2022; Dey et al., 2025).

muP compares the model with a narrow base model, and scales by how much each weight has
grown. The output layer, which it treats specially, is called the readout.

- `pairing` finds which of the base's parameters each of the model's corresponds to.
- `growth` measures how much wider than that one it is.
- `weights` is the recipe `mup`, which gives the initial values.
- `factors` finds what the model must multiply its attention and its branches by.
- `multipliers` is `mup_multipliers`: the learning rates, and those factors.
"""
