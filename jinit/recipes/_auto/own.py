"""Which of the values that a model gives itself its author has set on purpose."""

from collections.abc import Sequence

from jinit._params.context import LayerContext
from jinit._params.param import Param, context_of

_MOST = 0.6  # of the kernels. Fixup starts half of them at zero, and means it


def context(part: Param) -> LayerContext:
    """A part's place in the model. It is blank if no computation was read."""
    return context_of(part) or LayerContext()


def is_kernel(part: Param) -> bool:
    return part.role in ("kernel", "recurrent_kernel")


class OwnStart:
    """The model's own init. One whose kernels are mostly constant is a placeholder."""

    def __init__(self, parts: Sequence[Param]) -> None:
        kernels = [context(part).own_value for part in parts if is_kernel(part)]
        tables = [context(part).own_value for part in parts if part.role == "embedding"]
        weights = kernels or tables
        constant = sum(len(value.quantiles) == 1 for value in weights)
        self._is_placeholder = constant > _MOST * len(weights)
        # A model that draws with NumPy has no key in anything.
        keyless = sum(value.origin == "fixed" for value in kernels)
        self._uses_keys = keyless <= _MOST * len(kernels)

    def exists(self, part: Param) -> bool:
        """Whether the part has a value of its own that training could start from."""
        value = context(part).own_value
        if len(value.quantiles) == 1 and is_kernel(part):
            return self.purpose(part) is not None
        is_blank = self._is_placeholder and len(value.quantiles) == 1
        return value.origin != "absent" and not is_blank

    def purpose(self, part: Param) -> str | None:
        """What shows that the author has chosen the part's value, if anything does."""
        value = context(part).own_value
        if value.origin == "drawn" and context(part).sets_frequencies:
            return "the author's frequencies"
        if value.origin != "fixed":
            return None
        if len(value.quantiles) != 1:
            return "the author's values, from no key" if self._uses_keys else None
        number = value.quantiles[0]
        if self._is_placeholder:
            return None
        if is_kernel(part):
            is_chosen = number == 0
        elif part.role == "scale":
            is_chosen = number + part.offset != 1
        else:
            is_chosen = number != 0 or part.role == "embedding"
        return f"the author's {number:.3g}" if is_chosen else None
