"""The PyTorch model: a copy that can be run and shaken while the user's stays as it is.

In a fresh model many weights are equal: norms at 1, biases at 0, cloned layers. No run
can tell those apart, so pairing uses a copy in which they are *shaken*: given noise.
"""

import contextlib
import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch

from jinit._checkpoints.lazy import held
from jinit._checkpoints.parametrizations import folded_weights
from jinit._port.recording import Assumptions, Recording, sample_of
from jinit._port.torch_graph import Recorder, as_numpy, tensors_in
from jinit._random.precision import kind_of


class Reference:
    """The user's module in evaluation mode, on the CPU, in at least float32.

    Attributes:
        tensors: Its state dict in NumPy. A tied tensor has only its first name.
        shaken: The same, with those changed that values can't tell apart.
        first_names: For each name in the state dict, the first name of its tensor.
        folded: The kernels among `tensors` that it stores as a weight norm, each with
            the names of its direction and its magnitude.
        extra_state: What the state dict holds other than tensors.
    """

    def __init__(self, module: Any) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(
                f"reference= must be a torch.nn.Module, but is a "
                f"{type(module).__name__}. For tensors alone, use jinit.checkpoint."
            )
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(
                "reference= is scripted, so its steps can't be watched. Pass the "
                "module that it was made from."
            )
        self._module = _copy_of(module).eval()
        self._weights: dict[str, Any] = {}
        self.first_names: dict[str, str] = {}
        self.folded: dict[str, tuple[str, ...]] = {}
        self.extra_state: dict[str, Any] = {}
        names_by_id: dict[int, str] = {}
        for name, value in self._module.state_dict(keep_vars=True).items():
            if isinstance(value, torch.Tensor):
                self.first_names[name] = names_by_id.setdefault(id(value), name)
                self._weights[self.first_names[name]] = value
            else:
                self.extra_state[name] = value
        self.tensors = {name: as_numpy(value) for name, value in self._weights.items()}
        parameters = {name for name, _ in self._module.named_parameters()}
        self.shaken = self.tensors | _shaken(self.tensors, parameters)

    def fold_weight_norms(self) -> None:
        """From now on, each kernel under a weight norm counts as one plain tensor."""
        for tensors in (self.tensors, self.shaken):
            stored = {name: held(values) for name, values in tensors.items()}
            for name, kernel in folded_weights(stored).items():
                pieces = kernel.pieces
                # Pruning and spectral norm are folded there too, but stay as they are.
                if len(pieces) == 2 and pieces[1].endswith(("_g", ".original0")):
                    self.folded[name] = pieces
                    tensors[name] = kernel.values.read()

    def outputs(self, inputs: Sequence[Any]) -> dict[str, np.ndarray]:
        """What the module returns with its real weights, by path."""
        output = self._call(_as_tensors(inputs))
        return {name: as_numpy(tensor) for name, tensor in tensors_in(output)}

    def record(
        self, inputs: Sequence[Any], assumptions: Assumptions, is_shaken: bool = True
    ) -> Recording:
        """Runs the module, and returns the graph of that run."""
        arguments = _as_tensors(inputs)
        values = self.shaken if is_shaken else self.tensors
        graph = Recording(assumptions)
        recorder = Recorder(graph, self._weights, values, self.folded, arguments)
        with self._holding(values), recorder:
            output = self._call(arguments)
        return recorder.finish(output)

    @contextlib.contextmanager
    def _holding(self, values: Mapping[str, np.ndarray]) -> Iterator[None]:
        """Within this context, the module has these values in place of its own."""
        real = {}
        for name, weight in self._weights.items():
            if values[name] is not self.tensors[name]:
                real[name] = weight.data
                weight.data = torch.from_numpy(values[name])
        try:
            yield
        finally:
            for name, data in real.items():
                self._weights[name].data = data

    def _call(self, arguments: Sequence[Any]) -> Any:
        """What the module returns. PyTorch's random state stays as it was."""
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                output = self._module(*arguments)
        except Exception as error:  # The user's code may fail in any way.
            shapes = [tuple(tensor.shape) for _, tensor in tensors_in(arguments)]
            raise ValueError(
                f"The reference fails on inputs of the shapes {shapes}. If it takes "
                "others than our model, such as a batch or the channels first, pass "
                f"reference_inputs=(...,). The cause: {type(error).__name__}: {error}"
            ) from error
        if not any(tensors_in(output)):
            # A dataclass or a distribution.
            output = getattr(output, "__dict__", None)
        if not any(tensors_in(output)):
            raise ValueError("The reference returns no tensor to compare with.")
        return output


def as_arrays(inputs: Sequence[Any]) -> tuple[Any, ...]:
    """The inputs, with NumPy's arrays in place of PyTorch's and JAX's."""

    def as_array(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return as_numpy(value)
        if isinstance(value, jax.Array) and kind_of(value.dtype):
            # PyTorch's indices have 64 bits.
            return np.asarray(value, np.int64 if value.dtype == np.int32 else None)
        return value

    return tuple(jax.tree.map(as_array, list(inputs)))


def _as_tensors(inputs: Sequence[Any]) -> list[Any]:
    """New tensors, as the module may change its inputs in place."""

    def as_tensor(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        if kind_of(value.dtype) == "f":
            return torch.tensor(value.astype(np.float64), dtype=_float_type())
        return torch.tensor(value.copy())

    return list(jax.tree.map(as_tensor, list(inputs)))


def _float_type() -> Any:
    """PyTorch's dtype for the floats that JAX computes in by default."""
    return torch.float64 if jax.config.jax_enable_x64 else torch.float32


def _copy_of(module: Any) -> Any:
    """A deep copy that shares the memory of the matrices, which nothing writes to."""
    stand_ins: dict[int, Any] = {}  # by the id of a tensor, what the copy has for it
    for part in module.modules():
        # An embedding with a `max_norm` rescales its table as it runs.
        writes_weights = getattr(part, "max_norm", None) is not None
        # Weight norm and pruning keep a computed tensor, which can't be deep-copied.
        computed = [value for value in vars(part).values() if torch.is_tensor(value)]
        for tensor in (*part.parameters(False), *part.buffers(False), *computed):
            if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
                raise ValueError("The reference has no weights yet. Load them first.")
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            is_shared = is_parameter and tensor.ndim > 1 and not writes_weights
            dtype = _float_type() if tensor.is_floating_point() else tensor.dtype
            stand_in = tensor.detach().to("cpu", dtype, copy=not is_shared)
            if is_parameter:
                stand_in = torch.nn.Parameter(stand_in, requires_grad=False)
            stand_ins[id(tensor)] = stand_in
    return copy.deepcopy(module, stand_ins)


def _shaken(
    tensors: dict[str, np.ndarray], parameters: set[str]
) -> dict[str, np.ndarray]:
    """New values for the weights that are constant, tiny, or equal to another."""
    rng = np.random.default_rng(0)
    samples = {name: sample_of(values) for name, values in tensors.items()}
    counts = Counter(sample.tobytes() for sample in samples.values())
    shaken = {}
    for name, values in tensors.items():
        if values.dtype.kind != "f" or not values.size:
            continue
        # Other buffers are masks and tables, which our model may compute for itself.
        is_statistic = values.ndim == 1 and values.size > 1 and values[0] in (0, 1)
        is_flat = np.ptp(samples[name]) < 1e-4 and np.ptp(values) < 1e-4
        if is_flat and (name in parameters or is_statistic):
            noise = rng.uniform(-0.3, 0.3, values.shape)
            level = float(values.flat[0])
            if abs(level) >= 0.1:
                noise *= level  # which keeps a variance positive
            elif values.ndim > 1:
                noise *= 3 * (values.size / len(values)) ** -0.5
        elif counts[samples[name].tobytes()] > 1 and name in parameters:
            noise = rng.uniform(-0.5, 0.5, values.shape) * values
        else:
            continue
        shaken[name] = np.asarray(values + noise, values.dtype)
    return shaken
