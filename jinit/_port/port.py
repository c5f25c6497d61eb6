"""`port`: from the user's arguments to a checked `Port`."""

import copy
import importlib.util
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jinit._apply.init import init
from jinit._core.errors import bullets, check_number
from jinit._display.folding import folded
from jinit._display.progress import Progress
from jinit._frameworks.conventions import running_statistic
from jinit._frameworks.walk import is_array
from jinit._model.describe import describe, observe
from jinit._model.forward import ForwardPass, forward_pass
from jinit._model.tree import Tree
from jinit._port.causes import Explanation, epsilons_in
from jinit._port.examples import Example, magnified, starts_with_a_constant, varied
from jinit._port.formula import Formula
from jinit._port.graph import GraphArray
from jinit._port.options import options_for
from jinit._port.our_model import OurModel
from jinit._port.recording import Recording
from jinit._port.result import PairedWeight, Port
from jinit._port.search import MismatchError, Search, Stop
from jinit._random.keys import looks_like_key
from jinit._rules.matching import Matcher
from jinit._rules.rules import Rule, Rules, as_rules

if TYPE_CHECKING:
    from jinit._port.reference import Reference
    from jinit._port.torch_layers import CellForm

_SMALL_VARIANCE = 1e-3  # about that of a fresh embedding, as a norm's input
_MAGNIFICATION = 30  # takes values of size 1 well past the cap of a relu6


def port(
    key: jax.Array | Mapping[str, jax.Array],
    model: Any,
    /,
    *args: Any,
    reference: Any,
    reference_inputs: Sequence[Any] | None = None,
    inputs: Sequence[Any] | None = None,
    forward: Callable[..., Any] | None = None,
    rules: Rules = (),
    tolerance: float = 1e-4,
) -> Port:
    """Fills a JAX model with a PyTorch model's weights, and checks the result.

    Both models run on one example, and layers are paired by what flows through them.
    Names play no part. It needs the extra `torch`.

    Args:
        key: A PRNG key, for the leaves that `rules` draw.
        model: A Linen module or a function of a key, as for `init`.
        *args: The model's inputs, with real values.
        reference: A `torch.nn.Module` with its weights. A copy of it is run, in
            evaluation mode and in float32.
        reference_inputs: A tuple of its inputs. By default ours, less keys and flags.
        inputs: For a constructor, whose own arguments `args` are, a tuple of inputs
            for the model that it builds.
        forward: `forward(tree, *inputs)`, for a model that is not simply called.
        rules: Rules for the leaves that have no counterpart, such as a new head.
        tolerance: The relative difference that the two models may have.

    Returns:
        A `Port`, with the `tree`, its `error`, the `options` that repeat the load
        without PyTorch, and `state_dict` for the way back.

    Raises:
        ValueError: If the forward passes differ. It names the first layer that does,
            and the cause. Also if the example can't show where a weight belongs.

    Examples:
        >>> import torch
        >>> reference, x = torch.nn.Linear(3, 2), jax.random.normal(key, (4, 3))
        >>> port = jinit.port(key, nn.Dense(2), x, reference=reference)
        >>> port.options["leaves"]
        {'bias': '<bias>', 'kernel': '<weight>.T'}
    """
    if importlib.util.find_spec("torch") is None:
        raise ImportError(
            "jinit.port runs the PyTorch model, so it needs PyTorch: pip install "
            "'jinit[torch]'. Loading with a port's options doesn't."
        )
    from jinit._port.reference import Reference, as_arrays

    check_number("tolerance", tolerance, at_least=0)
    if not isinstance(reference_inputs, tuple | list | None):
        raise TypeError("reference_inputs= must be a tuple: reference_inputs=(x,).")
    model_forward = forward_pass(
        model, args, None, inputs=inputs, forward=forward, rngs=key
    )
    if model_forward is None:
        raise TypeError(
            "port needs to run the model. For a constructor pass inputs=(x,), and for "
            "a plain init function also forward=lambda params, x: .... For Haiku pass "
            "forward=lambda params, x: net.apply(params, None, x)."
        )
    if reference_inputs is None:
        reference_inputs = list(filter(_holds_data, model_forward.inputs))

    with Progress("jinit.port", None) as progress:
        progress.stage("tracing")
        theirs = Reference(reference)
        ours = _our_model(
            key, model, args, inputs, forward, model_forward, rules, theirs
        )
        if not any(call.is_rescaled for call in ours.usage.calls):
            theirs.fold_weight_norms()
        example = Example(ours.inputs, as_arrays(reference_inputs))
        return _Porting(ours, theirs, tolerance, progress).run(example)


def _holds_data(value: Any) -> bool:
    """Whether one of our inputs is for the reference too, unlike a key or a flag."""
    leaves = jax.tree.leaves(value)
    has_key = any(is_array(leaf) and looks_like_key(leaf) for leaf in leaves)
    return not has_key and not isinstance(value, bool)


def _our_model(
    key: Any,
    model: Any,
    args: tuple[Any, ...],
    inputs: Any,
    forward: Any,
    model_forward: ForwardPass,
    rules: Rules,
    reference: "Reference",
) -> OurModel:
    """Initializes and traces our model."""
    rules = as_rules(rules)
    initial = Tree(
        init(
            key,
            model,
            *args,
            inputs=inputs,
            forward=forward,
            rules=rules,
            progress=False,
        )
    )
    tree = observe(model, args, None, key).tree
    by_address = {at: leaf.value for leaf in initial.leaves for at in leaf.addresses}
    values = [by_address[leaf.addresses[0]] for leaf in tree.leaves]
    claimed = set()
    if rules:
        layers = describe(model, *args, inputs=inputs, forward=forward, rngs=key)
        claimed = _claimed_leaves(tree, layers, rules)
    return OurModel(tree, values, claimed, model_forward, reference.tensors)


def _claimed_leaves(tree: Tree, layers: Any, rules: Sequence[Rule]) -> set[int]:
    """The parameters that the rules name, and the statistics beside them.

    A recipe names none: it would take every leaf.
    """
    named = [rule for rule in rules if not rule.fallback]
    matcher = Matcher(named, layers, [])
    claimed, modules = set(), set()
    for number, leaf in enumerate(tree.leaves):
        if leaf.path not in layers:
            continue
        is_claimed = []
        for path in leaf.paths:
            winners = map(matcher.winner, layers[path].parts)
            is_claimed.append([bool(w and w.rule in named) for w in winners])
        if any(map(all, is_claimed)):
            claimed.add(number)
            modules.add(leaf.path.rpartition("/")[0])
        elif any(map(any, is_claimed)):
            raise ValueError(
                f"rules= claims only a part of {leaf.path!r}. Port all of it, and then "
                "change that part with jinit.reinit."
            )
    if len(claimed) == len(tree.parameters):
        raise ValueError(
            "rules= claims every parameter, so none is left to port. Name only those "
            "that the reference lacks, such as {'head/*': jinit.zeros}."
        )
    for number, leaf in enumerate(tree.leaves):
        statistic = running_statistic(leaf.path)
        if leaf.path not in layers and statistic and statistic[0] in modules:
            claimed.add(number)
    return claimed


class _Porting:
    """Searches on one example, and checks on all with the real weights."""

    def __init__(
        self, ours: OurModel, theirs: "Reference", tolerance: float, progress: Progress
    ) -> None:
        self._ours, self._theirs = ours, theirs
        self._tolerance, self._progress = tolerance, progress

    def run(self, given: Example) -> Port:
        examples = [given, *filter(None, [varied(given)])]
        if starts_with_a_constant(given):
            examples.reverse()
        # If the second example differs, a search on it mends the port or says why.
        for example in examples:
            search, in_order, cell_form = self._search(example)
            self._check_proven(search)
            formulas = self._formulas(search)
            leaves = list(self._ours.own_values)
            self._progress.stage("copying", len(formulas))
            for number, formula in formulas.items():
                values = formula.evaluate(self._theirs.tensors)
                leaves[number] = self._ours.as_leaf(number, values)
                self._progress.advance()

            self._progress.stage("checking")
            errors = [self._error(leaves, e, in_order, cell_form) for e in examples]
            if max(errors) <= self._tolerance:
                if len(examples) > 1:  # The two sides share inputs of floats.
                    self._check_large_values(leaves, example, in_order, cell_form)
                error = errors[0 if examples[0] is given else -1]
                return self._result(search, formulas, leaves, error)
        raise ValueError(self._final_complaint(search, max(errors)))

    def _search(self, example: Example) -> tuple[Search, bool, "CellForm"]:
        """Tries each reading of the reference. Raises for the one that got furthest."""
        failures: list[tuple[Search, Sequence[Stop]]] = []
        for recording, in_order, cell_form in self._readings(example):
            search, failed_stops = self._attempt(example, recording, in_order)
            if failed_stops is not None:
                failures.append((search, failed_stops))
                continue
            # If our cells have two biases, one of them got the sum and one nothing.
            if recording.has_cells and cell_form == "summed" and self._lacking(search):
                failures.append((search, search.stops))
                continue
            self._check_activations(search)
            self._check_epsilons(search)
            self._check_twin_outputs(search, example, in_order)
            return search, in_order, cell_form
        search, stops = max(failures, key=lambda failure: len(failure[1]))
        if stops is search.stops:
            self._check_proven(search)
        with np.errstate(all="ignore"):
            raise ValueError(Explanation(search, _first_to_differ(stops)).message())

    def _attempt(
        self, example: Example, recording: Recording, in_order: bool
    ) -> tuple[Search, Sequence[Stop] | None]:
        """A search that has run and, if it failed, the stops up to its failure."""
        tensors = self._theirs.shaken
        search = Search(
            self._ours, example.ours, recording, tensors, self._tolerance, in_order
        )
        try:
            with np.errstate(all="ignore"):
                search.run(self._progress)
        except MismatchError as error:
            return search, error.stops
        return search, None

    def _readings(
        self, example: Example
    ) -> Iterator[tuple[Recording, bool, "CellForm"]]:
        forms: list[CellForm] = ["summed", "separate", "joined"]
        sizes = [array.size for array in self._ours.graph.outputs.values()]
        # Outputs of one size are paired in their order, unless that proves impossible.
        orders = [True] if len(set(sizes)) == len(sizes) else [True, False]
        for in_order, cell_form in itertools.product(orders, forms):
            if cell_form == "summed":
                self._progress.stage("running the reference")
                recording = self._theirs.record(example.theirs, cell_form)
            elif recording.has_cells:
                recording = self._theirs.record(example.theirs, cell_form)
            else:
                continue
            yield recording, in_order, cell_form

    def _check_activations(self, search: Search) -> None:
        """The two GELUs are so close that an example may only just hide them."""
        for stop in search.stops:
            if stop.is_jump and stop.measurement.difference > self._tolerance / 10:
                explanation = Explanation(search, stop)
                if any(explanation.activation()):
                    raise ValueError(explanation.message())

    def _check_epsilons(self, search: Search) -> None:
        """An epsilon hardly shows on an example of size 1, but does on small values."""
        if epsilons_in(self._ours.graph.steps) == epsilons_in(search.recording.steps):
            return
        for stop in search.stops:
            if stop.measurement.theirs is not None:
                explanation = Explanation(search, stop)
                if explanation.epsilon_gap() / _SMALL_VARIANCE > self._tolerance:
                    raise ValueError(explanation.message())

    def _check_twin_outputs(
        self, search: Search, example: Example, in_order: bool
    ) -> None:
        """Raises if an output of ours could as well be another of the reference's.

        Two heads of one shape, such as a mean and a log-variance, also agree swapped.
        """
        for pair in self._ours.output_pairs(search.runner, search.recording, in_order):
            if not pair.is_guess:
                continue
            twins = search.recording.twins_of(pair.theirs)
            if twins and not in_order and pair.ours != pair.theirs:
                raise ValueError(
                    "The outputs agree only if two heads of one shape trade places: "
                    f"our output{pair.ours} with the reference's output{pair.theirs}. "
                    "Return them in the reference's order. If you do, compare what is "
                    "done to each after its last layer."
                )
            for twin in twins:
                recording = copy.copy(search.recording)
                recording.forced_outputs = {pair.ours: twin}
                _, failed_stops = self._attempt(example, recording, in_order)
                if failed_stops is None:
                    raise ValueError(
                        f"Nothing shows whether our output{pair.ours.rstrip('/')} is "
                        f"the reference's output{pair.theirs} or its output{twin}: "
                        "both fit, with different weights. Return what the reference "
                        "does, a tuple in its order or a dict with its keys, if need "
                        "be from a forward=."
                    )

    def _check_large_values(
        self, leaves: Sequence[Any], example: Example, in_order: bool, form: "CellForm"
    ) -> None:
        """Raises for activations that agree only on small values, as relu and relu6 do.

        Large values also magnify rounding, so no other difference counts here.
        """
        large = magnified(example, _MAGNIFICATION)
        try:
            error = self._error(leaves, large, in_order, form)
        except ValueError:  # The reference may refuse values out of its range.
            return
        if not 10 * self._tolerance < error < np.inf:
            return
        recording = self._theirs.record(large.theirs, form)
        search, failed_stops = self._attempt(large, recording, in_order)
        if failed_stops:
            with np.errstate(all="ignore"):
                explanation = Explanation(search, _first_to_differ(failed_stops))
                if any(explanation.activation()):
                    raise ValueError(
                        f"The models agree on the example, but not on {_MAGNIFICATION} "
                        f"times its values. {explanation.message()}"
                    )

    def _formulas(self, search: Search) -> dict[int, Formula]:
        """By number, the formula of each leaf that comes whole from the reference."""
        by_weight = {}
        for weight, candidate in search.placed.items():
            if candidate.formula is not None:
                by_weight[weight] = candidate.formula
        formulas = {}
        for number, leaf_parts in self._ours.parts.items():
            if by_weight.keys() >= set(leaf_parts.weights()):
                formulas[number] = leaf_parts.formula(by_weight)

        # Haiku keeps each running average twice, and reads only one in evaluation.
        numbers = {self._ours.tree.leaves[n].path: n for n in self._ours.parts}
        for path, number in numbers.items():
            twin = numbers.get(path.removesuffix("hidden") + "average")
            if path.endswith("_ema/hidden") and twin in formulas:
                formulas[number] = formulas[twin]
        return formulas

    def _lacking(self, search: Search) -> list[str]:
        """The weights that should have come from the reference, and haven't."""
        ours, formulas, names = self._ours, self._formulas(search), []
        for weight, number in ours.wanted.items():
            candidate = search.placed.get(weight)
            if number in formulas or (candidate and candidate.formula):
                continue
            is_whole = len(ours.parts[number].weights()) == 1
            # A kept table that varies has passed the run, as no random draw would.
            is_table = candidate is not None and np.ptp(ours.own_value(weight.array))
            if ours.is_learned(weight) and not (is_whole and is_table):
                names.append(weight.name)
        return names

    def _check_proven(self, search: Search) -> None:
        """Raises for weights about which the run has shown nothing."""
        names = self._lacking(search)
        if names:
            path = names[0].partition("[")[0]
            raise ValueError(
                "The reference has nothing for these, or the example doesn't reach "
                "them. If they are new, claim them with rules=, as in "
                f"rules={{{path!r}: jinit.keep}}:" + bullets(folded(names), 20)
            )
        for weight, features in search.doubtful:
            if not search.has_effect(weight, features, search.stops[-1].measurement):
                raise ValueError(
                    f"The example can't show whether {weight.name} is ported right: "
                    "the outputs don't depend on it, or on a part of it. Pass a longer "
                    "or more varied example, or claim it with rules=."
                )

    def _error(
        self, leaves: Sequence[Any], example: Example, in_order: bool, form: "CellForm"
    ) -> float:
        """The outputs' difference with the real weights."""
        recording = Recording()
        if self._ours.has_claimed_outputs:
            recording = self._theirs.record(example.theirs, form, is_shaken=False)
        for name, values in self._theirs.outputs(example.theirs).items():
            recording.outputs[name] = GraphArray(values.shape)
            recording.values[recording.outputs[name]] = values
        runner = self._ours.run(leaves, example.ours)
        with np.errstate(all="ignore"):
            return self._ours.compare_outputs(runner, recording, in_order).difference

    def _final_complaint(self, search: Search, error: float) -> str:
        complaint = (
            f"The outputs differ by {error:.1e}, which is more than the tolerance of "
            f"{self._tolerance:g}. "
        )
        jumps = [stop for stop in search.stops if stop.is_jump]
        if not jumps:
            return complaint + (
                "No single layer differs, so rounding adds up, or a dtype is too "
                "narrow for the weights. If that is acceptable, raise tolerance=."
            )
        return complaint + Explanation(search, _first_to_differ(jumps)).message()

    def _result(
        self,
        search: Search,
        formulas: Mapping[int, Formula],
        leaves: Sequence[Any],
        error: float,
    ) -> Port:
        weights = []
        for stop in search.stops:
            for weight in stop.weights:
                formula = search.placed[weight].formula
                if formula is not None:
                    difference = stop.measurement.difference
                    weights.append(PairedWeight(weight.name, formula, difference))
        tree = self._ours.tree
        by_path = {tree.leaves[number].path: formulas[number] for number in formulas}
        read = {p: f for p, f in by_path.items() if not p.endswith("_ema/hidden")}
        first_names = self._theirs.first_names
        unported = _unported(self._theirs.tensors, list(read.values()))
        return Port(
            tree.skeleton.fill(leaves),
            error,
            options_for(by_path, first_names, self._theirs.folded),
            weights,
            read,
            first_names,
            self._theirs.folded,
            unported,
            self._theirs.extra_state,
        )


def _first_to_differ(stops: Sequence[Stop]) -> Stop:
    """The last stop, or an earlier jump that is large enough to explain it."""
    least = stops[-1].measurement.difference / 30
    first = stops[-1]
    for stop in stops[-2::-1]:
        # A factor that was let pass is to blame if the step behind it didn't undo it.
        is_scaled = stop.measurement.factor != 1
        is_next = stop.call is not None and stop.call.weight in first.weights
        is_large = stop.is_jump and stop.measurement.difference >= least
        if is_large or (is_scaled and (is_next or not first.weights)):
            first = stop
    return first


def _unported(
    tensors: Mapping[str, np.ndarray], formulas: Sequence[Formula]
) -> dict[str, Any]:
    """Copies of the tensors that the formulas don't use in full."""
    is_used: dict[str, Any] = {}
    for formula in formulas:
        for name, part in formula.invert(np.broadcast_to(np.int8(0), formula.shape)):
            is_used[name] = is_used.get(name, False) | ~np.ma.getmask(part)
    return {
        name: values.copy()
        for name, values in tensors.items()
        if not np.all(is_used.get(name, False))
    }
