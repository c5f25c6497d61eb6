import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")

KEY = jax.random.key(0)


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def tokens(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 20, shape)


def channels_first(images):
    return np.moveaxis(images, -1, 1)


def trained(module, seed=0):
    """The module with weights and statistics that are all different."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.rand(tensor.shape, generator=generator)
            if name.endswith("running_var"):
                tensor.copy_(0.5 + noise)
            elif tensor.ndim == 1:
                tensor.copy_(tensor.mean().round() + 0.6 * noise - 0.3)
            else:
                tensor.copy_((noise - 0.5) * 3 * tensor[0].numel() ** -0.5)
    return module.eval()


def run(module, *inputs):
    with torch.no_grad():
        output = module(*map(torch.tensor, inputs))
    return jax.tree.map(np.asarray, output)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())


def nudged(tree):
    """A stand-in for training: every float changes, and variances stay positive."""
    rng = np.random.default_rng(0)

    def nudge(leaf):
        if getattr(leaf, "dtype", None) != np.float32:
            return leaf
        return np.asarray(leaf) * rng.uniform(0.8, 1.2, leaf.shape).astype("f4")

    return jax.tree.map(nudge, tree)


def assert_ports(port, reference, apply, ours, theirs=None):
    """On other inputs: the port equals the reference, and does so on the way back."""
    theirs = ours if theirs is None else theirs
    assert port.error < 1e-4
    assert_close(apply(port.tree, ours), run(reference.eval(), theirs))
    tree = nudged(port.tree)
    reference.load_state_dict(port.state_dict(tree), strict=True)
    assert_close(apply(tree, ours), run(reference, theirs))
