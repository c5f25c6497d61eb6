"""A checkpoint beside one model: the values for each leaf, and what is left over."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jinit._checkpoints import converting
from jinit._checkpoints.adapting import Found
from jinit._checkpoints.checkpoint import Checkpoint, Layout
from jinit._checkpoints.converting import MisfitError
from jinit._checkpoints.files import Unreadable
from jinit._checkpoints.finding import Finder, Match
from jinit._checkpoints.lazy import Computed, Lazy, filled, stacked
from jinit._checkpoints.names import Offer, Place, run_of
from jinit._checkpoints.targets import Target
from jinit._core.geometry import Shape, without_axes
from jinit._frameworks.conventions import running_statistic
from jinit._jax.tracers import is_traced
from jinit._params.spec import Spec
from jinit._random.precision import kind_of

# A trained norm has seen so many batches that no correction for its start remains.
TRAINED = {"counter": 10**8, "first_time": False}


def _agreeing(values: Lazy, copy: Lazy, others: Sequence[Lazy], complaint: str) -> Lazy:
    """`values`, which raise when read unless `copy` equals them or one of `others`."""

    def check(own: Any, twin: Any, *rest: Any) -> Any:
        if is_traced(own, twin) or any(np.array_equal(twin, x) for x in (own, *rest)):
            return own
        raise ValueError(complaint)

    return Computed(values.shape, values.dtype, (values, copy, *others), check, True)


class Binding:
    def __init__(
        self, source: Checkpoint, targets: Sequence[Target], root: str
    ) -> None:
        self.source, self.finder = source, Finder(source, targets, root)
        self._tensors = dict(source.tensors)
        self._takers: dict[Offer, Spec] = {}
        for match in (m for own in self.finder.matches.values() for m in own):
            for layers, spec in zip(match.inputs, match.specs, strict=True):
                self._takers |= dict.fromkeys(layers.values(), spec)
        self.used: set[Offer] = set()
        self.unclaimed: dict[str, str] = {}  # tensors, and targets that have no rule
        for target, matches in self.finder.matches.items():
            self._note_uses(target, matches)
        self.copies = set(self._tied_copies())

    def _note_uses(self, target: Target, matches: Sequence[Match]) -> None:
        claimed = {claim.part.index for claim in target.claims if claim.rule}
        path = target.leaf.path
        follows = not target.is_parameter and self.finder.names.has_parameters(path)
        for match in matches:
            for place in match.places:
                index, offers = match.index_of(place), [x[place] for x in match.inputs]
                if follows or index in claimed or (claimed and index is None):
                    self.used.update(offers)
                else:
                    self.unclaimed |= {each.name: path for each in offers}

    def uses(self, name: str) -> bool:
        offers = self.finder.offers[name]
        return any(self.used.issuperset(each.siblings) for each in offers)

    def _tied_copies(self) -> Iterator[str]:
        """What nothing uses and looks like a used table. Reading it will tell."""
        tables: dict[tuple[Shape, Any], list[str]] = defaultdict(list)
        for offer, spec in self._takers.items():
            tensor = self._tensors[offer.name]
            if spec.layer == "embed" and offer in self.used:
                tables[tensor.shape, tensor.dtype].append(offer.name)
        for name, copy in self.source.tensors.items():
            alike = tables.get((copy.shape, copy.dtype))
            is_in_block = any(segment.isdecimal() for segment in run_of(name)[1:])
            if alike and not (is_in_block or name in self.unclaimed or self.uses(name)):
                table, *others = (self._tensors[each] for each in alike)
                complaint = (
                    f"Nothing uses {name}. It has the shape of {alike[0]}, but other "
                    "values, so it is no copy of a tied weight. Give the model a "
                    f"parameter for it, or leave it out with ignore=[{name!r}]."
                )
                self._tensors[alike[0]] = _agreeing(table, copy, others, complaint)
                yield name

    def names_of(self, target: Target) -> dict[int | None, list[str]]:
        """The tensors that go into each layer of a stack, or under None into all."""
        names: dict[int | None, list[str]] = defaultdict(list)
        for match in self.finder.matches[target][:1]:
            for place in match.places:
                own = dict.fromkeys(layers[place].name for layers in match.inputs)
                names[match.index_of(place)] += own
        return dict(names)

    def find(self, target: Target, layout: Layout | None = None) -> Found | None:
        """`layout` is tried in place of the checkpoint's own."""
        leaf, matches = (
            target.leaf,
            [m for m in self.finder.matches[target] if m.places],
        )
        if not matches:
            statistic = not target.is_parameter and running_statistic(leaf.path)
            if statistic and statistic[1] in TRAINED:
                return Found(filled(leaf.shape, leaf.dtype, TRAINED[statistic[1]]))
            return None
        first, *twins = (self._found(match, layout) for match in matches)
        names = sorted({each.name for match in matches for each in match.offers})
        complaint = (
            f"{' = '.join(target.paths)}: tied here, but {' and '.join(names)} differ "
            "in the source. Choose one, and name the other in ignore=."
        )
        values = first.values
        for twin in twins:
            if twin.values.shape != values.shape:
                raise MisfitError("tied here, but of several shapes in the source")
            values = _agreeing(values, twin.values, (), complaint)
        return Found(values, first.absent)

    def _found(self, match: Match, layout: Layout | None) -> Found:
        axes, places = match.stacking.axes, match.places
        if places == [()] and not axes:
            return Found(self._layer(match, (), (), layout))
        if places == [()]:  # the source is stacked too
            offer = match.inputs[0][()]
            tensor, own = self._tensors[offer.name], self._stack_axes(match, offer)
            if tensor.ndim <= max(own):
                raise MisfitError
            sizes = tuple(tensor.shape[axis] for axis in own)
            layers = {p: self._layer(match, (), p, layout) for p in np.ndindex(sizes)}
        else:
            sizes = tuple(match.view.shape[axis] for axis in axes)
            layers = {p: self._layer(match, p, (), layout) for p in places}
        if len({each.shape for each in layers.values()}) != 1:
            raise MisfitError("the source's layers differ in their shapes")
        one, every = next(iter(layers.values())), list(np.ndindex(sizes))
        absent = {match.index_of(place) for place in every if place not in layers}
        if absent and absent & {match.index_of(place) for place in layers}:
            raise MisfitError(f"the source has only {len(layers)} of its {len(every)}")
        blank = filled(one.shape, one.dtype, 0)
        stack = stacked([layers.get(place, blank) for place in every])
        stack = stack.reshaped((*sizes, *one.shape))
        order = [*axes, *without_axes(tuple(range(stack.ndim)), axes)]
        if max(axes) >= stack.ndim:
            raise MisfitError
        indices = frozenset(index for index in absent if index is not None)
        return Found(stack.transposed(np.argsort(order).tolist()), indices)

    def _stack_axes(self, match: Match, offer: Offer) -> Shape:
        axes = match.stacking.axes
        is_like_ours = self.source.layout_of(offer.name) == "flax"
        return axes if is_like_ours else tuple(range(len(axes)))

    def _tensor(self, match: Match, offer: Offer, within: Place) -> Lazy:
        tensor = self._tensors[offer.name]
        if isinstance(tensor, Unreadable):
            raise MisfitError(
                f"safetensors can't hand {tensor.format} to NumPy. Load the file with "
                "safetensors.torch.load_file, and pass that mapping"
            )
        if not within:
            return tensor
        axes = self._stack_axes(match, offer)
        for axis, position in zip(axes, within, strict=True):
            tensor = tensor.cut(axis, position, position + 1)
        return tensor.reshaped(without_axes(tensor.shape, axes))

    def _layer(
        self, match: Match, place: Place, within: Place, layout: Layout | None
    ) -> Lazy:
        """From the tensors numbered `place`, the layer `within` their own stack."""
        offers = [layers[place] for layers in match.inputs]
        tensors = [self._tensor(match, offer, within) for offer in offers]
        if match.cell is not None:
            return match.cell.values(
                dict(zip(match.cell.tensors, tensors, strict=True))
            )
        layer = match.stacking.layer
        if self._is_packed(offers[0], layout) and converting.holds_qkv(layer):
            return converting.from_packed(tensors[0], layer)
        each = zip(offers, tensors, match.specs, strict=True)
        shares = [self._converted(*one, layout) for one in each]
        if len(shares) == 1:
            return shares[0]
        assert layer.fused
        return converting.fused_from(shares, layer.fused)

    def _is_packed(self, offer: Offer, layout: Layout | None) -> bool:
        """Whether it is all of nn.MultiheadAttention's q, k and v, in that order."""
        return (
            offer.spelling[-1] in ("in_proj_weight", "in_proj_bias")
            and len(offer.pieces) == 1
            and (layout or self.source.layout_of(offer.name)) == "torch"
            and not self.source.is_converted(offer.name)
        )

    def _converted(
        self, offer: Offer, tensor: Lazy, spec: Spec, layout: Layout | None
    ) -> Lazy:
        layout = layout or self.source.layout_of(offer.name)
        if layout is None and converting.is_matrix(spec):
            raise MisfitError("no glob of layout= matches it. End with '**'")
        takers = [self._takers.get(each) for each in offer.siblings]
        if len(takers) > 1 and any(
            each and each.role == "embedding" for each in takers
        ):
            layout = "torch"  # a table that serves as the head too is not split
        elif len(takers) > 1:
            widths = [converting.width_of(each or spec) for each in takers]
            tensor = converting.piece_of(tensor, spec, layout, widths, offer.piece)
        is_unknown = spec.role == "other" and not converting.is_matrix(spec)
        is_layers = layout == "torch" and offer.spelling[-1] == "weight"
        if is_unknown and is_layers and tensor.ndim == len(spec.weight.shape) == 2:
            return converting.of_unknown_kind(tensor, spec.weight.shape)
        return converting.converted(tensor, spec, layout or "flax")


def is_buffer(name: str, tensors: Mapping[str, Lazy]) -> bool:
    """Counters, masks and position ids are no weights, but a quantized kernel is."""
    tensor = tensors[name]
    is_kernel = tensor.ndim > 1 and name.endswith(("weight", "kernel"))
    return kind_of(tensor.dtype) == "i" and not is_kernel
