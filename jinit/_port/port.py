"""`port`: from the user's arguments to a checked `Port`.

"Ours" is the JAX model's, and "theirs" the PyTorch reference's. A `Search` places our
weights, and compares the two models at *stops*: each kernel's input, and the outputs.
Agreement on one example is no proof, so the checks here then refuse what it can hide.
"""

import copy
import functools
import importlib.util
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
from jinit._model.forward import forward_pass
from jinit._model.tree import Tree
from jinit._port.causes import Explanation, epsilons_in, first_to_differ
from jinit._port.examples import Example, magnified, starts_with_a_constant, varied
from jinit._port.formula import TensorFormula
from jinit._port.graph import GraphArray
from jinit._port.options import options_for
from jinit._port.our_model import OurModel, is_spare_average
from jinit._port.recording import Assumptions, Recording
from jinit._port.result import PairedWeight, Port
from jinit._port.search import Search
from jinit._random.keys import looks_like_key
from jinit._rules.matching import Matcher
from jinit._rules.rules import Rule, Rules, as_rules

if TYPE_CHECKING:
    from jinit._port.reference import Reference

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
        rules = as_rules(rules)
        how_to_run: dict[str, Any] = {"inputs": inputs, "forward": forward}
        initial = init(key, model, *args, rules=rules, progress=False, **how_to_run)
        tree = observe(model, args, None, key).tree
        values = _values_in(initial, tree)
        del initial  # `OurModel` frees the large values that will be replaced.
        claimed = set()
        if rules:
            layers = describe(model, *args, rngs=key, **how_to_run)
            claimed = _claimed_leaves(tree, layers, rules)
        ours = OurModel(tree, values, claimed, model_forward, theirs.tensors)
        # A weight norm of theirs stays in two pieces only if we have one too.
        if not any(call.is_rescaled for call in ours.usage.calls):
            theirs.fold_weight_norms()
        example = Example(list(ours.inputs.values()), as_arrays(reference_inputs))
        return _Porting(ours, theirs, tolerance, progress).run(example)


def _holds_data(value: Any) -> bool:
    """Whether one of our inputs is for the reference too, unlike a key or a flag."""
    leaves = jax.tree.leaves(value)
    has_key = any(is_array(leaf) and looks_like_key(leaf) for leaf in leaves)
    return not has_key and not isinstance(value, bool)


def _values_in(initial: Any, tree: Tree) -> list[Any]:
    """For each leaf of a traced tree, the array at its address in a real one."""
    by_address = {}
    for leaf in Tree(initial).leaves:
        by_address.update(dict.fromkeys(leaf.addresses, leaf.value))
    return [by_address[leaf.addresses[0]] for leaf in tree.leaves]


def _claimed_leaves(tree: Tree, layers: Any, rules: Sequence[Rule]) -> set[int]:
    """The numbers of the parameters that the rules name, and of their statistics.

    A recipe names none: it would take every leaf.
    """
    named = [rule for rule in rules if not rule.fallback]
    matcher = Matcher(named, layers, [])

    def is_named(part: Any) -> bool:
        winner = matcher.winner(part)
        return winner is not None and winner.rule in named

    claimed, modules = set(), set()
    for number, leaf in enumerate(tree.leaves):
        if leaf.path not in layers:
            continue
        # A tied leaf has several paths, and a fused one several parts under each.
        is_claimed = [list(map(is_named, layers[path].parts)) for path in leaf.paths]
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
        """The port that agrees on the user's example and on a varied one, or raises."""
        examples = [given, *filter(None, [varied(given)])]
        if starts_with_a_constant(given):
            examples.reverse()
        # If the second example differs, a search on it mends the port or says why.
        for example in examples:
            search = self._search(example)
            _check_proven(search)
            formulas = _formulas(search)
            leaves = list(self._ours.initial_values)
            self._progress.stage("copying", len(formulas))
            for number, formula in formulas.items():
                values = formula.evaluate(self._theirs.tensors)
                leaves[number] = self._ours.as_leaf(number, values)
                self._progress.advance()

            self._progress.stage("checking")
            assumptions = search.recording.assumptions
            errors = [self._error(leaves, other, assumptions) for other in examples]
            if max(errors) <= self._tolerance:
                if len(examples) > 1:  # The two sides share inputs of floats.
                    self._check_large_values(leaves, example, assumptions)
                error = errors[0 if examples[0] is given else -1]
                return self._result(search, formulas, leaves, error)
        raise ValueError(self._final_complaint(search, max(errors)))

    @np.errstate(all="ignore")
    def _search(self, example: Example) -> Search:
        """The first search that succeeds. If none does, it explains the furthest."""
        failures = []
        for recording in self._recordings(example):
            search = self._attempt(example, recording)
            # If our cells have two biases, one of them got the sum and one nothing.
            is_summed = (
                recording.has_cells and recording.assumptions.cell_form == "summed"
            )
            if not search.has_failed and not (is_summed and _lacking(search)):
                self._check_activations(search)
                self._check_epsilons(search)
                self._check_twin_outputs(search, example)
                return search
            failures.append(search)
        search = max(failures, key=lambda failure: len(failure.stops))
        if not search.has_failed:
            _check_proven(search)
        raise ValueError(Explanation(search, first_to_differ(search.stops)).message())

    def _attempt(self, example: Example, recording: Recording) -> Search:
        """Runs one search, beside a recording of the reference with shaken weights."""
        tensors = self._theirs.shaken
        search = Search(self._ours, example.ours, recording, tensors, self._tolerance)
        search.run(self._progress)
        return search

    def _recordings(self, example: Example) -> Iterator[Recording]:
        """Runs the reference under each set of assumptions, the likeliest first."""
        sizes = [array.size for array in self._ours.graph.outputs.values()]
        # Outputs of one size are paired in their order, unless that proves impossible.
        orders = [True] if len(set(sizes)) == len(sizes) else [True, False]
        for in_order in orders:
            self._progress.stage("running the reference")
            record = functools.partial(self._theirs.record, example.theirs)
            recording = record(Assumptions("summed", in_order))
            yield recording
            if recording.has_cells:
                yield record(Assumptions("separate", in_order))
                yield record(Assumptions("joined", in_order))

    def _check_activations(self, search: Search) -> None:
        """Raises for two activations that the tolerance barely hides, as GELUs."""
        for stop in search.stops:
            if stop.is_jump and stop.measurement.difference > self._tolerance / 10:
                explanation = Explanation(search, stop)
                if any(explanation.activation()):
                    raise ValueError(explanation.message())

    def _check_epsilons(self, search: Search) -> None:
        """Raises for two epsilons that would show on smaller values than these."""
        if epsilons_in(self._ours.graph.steps) == epsilons_in(search.recording.steps):
            return
        for stop in search.stops:
            if stop.measurement.theirs is not None:
                explanation = Explanation(search, stop)
                if explanation.epsilon_gap() / _SMALL_VARIANCE > self._tolerance:
                    raise ValueError(explanation.message())

    def _check_twin_outputs(self, search: Search, example: Example) -> None:
        """Raises if an output of ours could as well be another of the reference's.

        Two heads of one shape, such as a mean and a log-variance, also agree swapped.
        """
        assumptions = search.recording.assumptions
        for pair in self._ours.output_pairs(search.runner, search.recording):
            twins = search.recording.twins_of(pair.theirs) if pair.is_guess else []
            if twins and not assumptions.in_order and pair.ours != pair.theirs:
                raise ValueError(
                    "The outputs agree only if two heads of one shape trade places: "
                    f"our output{pair.ours} with the reference's output{pair.theirs}. "
                    "Return them in the reference's order. If you do, compare what is "
                    "done to each after its last layer."
                )
            for twin in twins:
                swapped = copy.copy(search.recording)
                swapped.assumptions = assumptions._replace(
                    forced_outputs={pair.ours: twin}
                )
                if not self._attempt(example, swapped).has_failed:
                    raise ValueError(
                        f"Nothing shows whether our output{pair.ours.rstrip('/')} is "
                        f"the reference's output{pair.theirs} or its output{twin}: "
                        "both fit, with different weights. Return what the reference "
                        "does, a tuple in its order or a dict with its keys, if need "
                        "be from a forward=."
                    )

    @np.errstate(all="ignore")
    def _check_large_values(
        self, leaves: Sequence[Any], example: Example, assumptions: Assumptions
    ) -> None:
        """Raises for activations that agree only on small values, as relu and relu6 do.

        Large values also magnify rounding, so no other difference counts here.
        """
        large = magnified(example, _MAGNIFICATION)
        try:
            error = self._error(leaves, large, assumptions)
        except ValueError:  # The reference may refuse values out of its range.
            return
        if not 10 * self._tolerance < error < np.inf:
            return
        search = self._attempt(large, self._theirs.record(large.theirs, assumptions))
        if search.has_failed:
            explanation = Explanation(search, first_to_differ(search.stops))
            if any(explanation.activation()):
                raise ValueError(
                    f"The models agree on the example, but not on {_MAGNIFICATION} "
                    f"times its values. {explanation.message()}"
                )

    @np.errstate(all="ignore")
    def _error(
        self, leaves: Sequence[Any], example: Example, assumptions: Assumptions
    ) -> float:
        """The outputs' difference with the real weights."""
        recording = Recording(assumptions)
        if self._ours.claimed_outputs:  # They are compared before the claimed leaves.
            recording = self._theirs.record(
                example.theirs, assumptions, is_shaken=False
            )
        for name, values in self._theirs.outputs(example.theirs).items():
            recording.add_output(name, GraphArray(values.shape), values)
        runner = self._ours.run(leaves, example.ours)
        return self._ours.compare_outputs(runner, recording).difference

    def _final_complaint(self, search: Search, error: float) -> str:
        """The message for outputs that differ although the search has succeeded."""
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
        return complaint + Explanation(search, first_to_differ(jumps)).message()

    def _result(
        self,
        search: Search,
        formulas: Mapping[int, TensorFormula],
        leaves: Sequence[Any],
        error: float,
    ) -> Port:
        """The `Port` with these leaves, and what its table and its way back need."""
        weights = []
        for stop in search.stops:
            for weight in stop.weights:
                formula = search.ledger.placed[weight].formula
                if formula is not None:
                    difference = stop.measurement.difference
                    weights.append(PairedWeight(weight.name, formula, difference))
        tree, theirs = self._ours.tree, self._theirs
        by_path = {tree.leaves[number].path: formulas[number] for number in formulas}
        read = {path: by_path[path] for path in by_path if not is_spare_average(path)}
        return Port(
            tree.skeleton.fill(leaves),
            error,
            options_for(by_path, theirs.first_names, theirs.folded),
            weights,
            read,
            theirs.first_names,
            theirs.folded,
            _unported(theirs.tensors, list(read.values())),
            theirs.extra_state,
        )


def _formulas(search: Search) -> dict[int, TensorFormula]:
    """By number, the formula of each leaf that comes whole from the reference."""
    by_weight = {
        weight: candidate.formula
        for weight, candidate in search.ledger.placed.items()
        if candidate.formula is not None
    }
    return search.model.leaf_formulas(by_weight)


def _lacking(search: Search) -> list[str]:
    """Names the weights that should have come from the reference, and haven't."""
    ours, formulas, names = search.model, _formulas(search), []
    for number, parts in ours.parts.items():
        weights = parts.weights()
        for weight in weights:
            if number in formulas or search.ledger.candidate_of(weight).formula:
                continue
            # A kept table that varies has passed the run, as no random draw would.
            is_kept = len(weights) == 1 and weight in search.ledger.placed
            is_table = is_kept and np.ptp(ours.initial_value(weight))
            if ours.is_learned(weight) and not is_table:
                names.append(weight.name)
    return names


def _check_proven(search: Search) -> None:
    """Raises for weights about which the run has shown nothing."""
    names = _lacking(search)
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


def _unported(
    tensors: Mapping[str, np.ndarray], formulas: Sequence[TensorFormula]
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
