"""The names that libraries give to a layer's leaves, by what the leaf is.

PyTorch and Equinox call a kernel, a scale and a table alike "weight". That name says
the least, so it comes last.
"""

KERNEL = ("kernel", "w", "weight")
BIAS = ("bias", "b")
EMBEDDING = ("embedding", "embeddings", "weight")

# The leaves of a norm.
SCALE = ("scale", "gamma", "weight")
OFFSET = ("bias", "beta", "offset")
MEAN = ("running_mean", "mean", "moving_mean")
VARIANCE = ("running_var", "var", "moving_variance")
