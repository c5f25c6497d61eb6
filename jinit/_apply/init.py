"""`init`: a model's own initialization, sooner, with rules and shardings on top.

The model's init is traced, not run. The trace tells what each parameter is, so the
rules can be planned. The engine then makes, in one go, the model's own values for the
leaves that need them and the rules' values for the others.

An init that can't be traced or taken apart is run as it is, and the rules and shardings
are applied to its result. The values are the same either way.
"""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax

from jinit._apply import placement
from jinit._apply.drawing import draw_jobs, leaf_draws
from jinit._apply.execution import execute, needs_own_value
from jinit._apply.planning import Unmatched, plan_leaves, plan_plain_copy
from jinit._core.sharding import current_mesh
from jinit._display.progress import Progress
from jinit._display.warnings import warn
from jinit._engine.batching import compute_in_trace
from jinit._engine.graph import LoweringError, Value, cut
from jinit._engine.interpreter import interpret, known, placeholder
from jinit._engine.jobs import Job, default_device
from jinit._engine.loops import with_loops_merged
from jinit._engine.runner import run
from jinit._engine.stages import jobs_for
from jinit._jax.jaxprs import can_replay, uses_64_bits, weakly_typed
from jinit._jax.tracers import is_tracing
from jinit._model import tracing
from jinit._model.calling import ModelCall
from jinit._model.forward import ForwardPass, forward_pass, with_computation
from jinit._model.leaks import holds_tracer
from jinit._model.reading import with_corrections
from jinit._model.tracing import (
    ObservedModel,
    is_built,
    postponing_full_collections,
    with_starts,
)
from jinit._params.param import Param, owners_of
from jinit._random.keys import as_key, looks_like_key, params_key
from jinit._rules.planned import PlannedLeaf
from jinit._rules.rules import Rule, Rules, as_rules

_log = logging.getLogger("jinit")


def init(
    key: jax.Array | Mapping[str, jax.Array],
    model: Any,
    /,
    *args: Any,
    inputs: Sequence[Any] | None = None,
    forward: Callable[..., Any] | None = None,
    layers: Mapping[str, Param] | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    rules: Rules = (),
    shardings: Any = None,
    unmatched: Unmatched = "keep",
    progress: bool | None = None,
) -> Any:
    """What `model.init(key, *args)` or `model(key, *args)` returns, only sooner.

    The init is traced once and cut into one small program for each kind of leaf, so
    the forward pass never runs. An init that can't be cut up is run as it is.

    Args:
        key: A PRNG key, or for Linen a dict of keys.
        model: A Linen module, or any function of a key: an NNX or Equinox constructor,
            or Haiku's `init`.
        *args: The model's inputs. Shapes will do, unless the init depends on data.
        inputs: For a constructor, whose own arguments `args` are, a tuple of inputs
            for the model that it builds. Rules then know the model's computation.
        forward: `forward(tree, *inputs)`, for a model that is not simply called, as
            for `describe`.
        layers: Some or all of what `describe` returns, corrected by `Param.replace`.
        model_kwargs: Keyword arguments for the model.
        rules: As for `reinit`, with the same values. A module's `init_rules()` apply
            too. Every other leaf gets the model's own values.
        shardings: A tree of shardings or a prefix of one. Without it, Flax's
            partitioning metadata applies, under a mesh.
        unmatched: "error" requires a rule for every parameter.
        progress: Whether to show a progress bar. By default one appears after two
            seconds, on a terminal or in a notebook.

    Returns:
        What the model's own init returns, with the rules' values in it.

    Examples:
        >>> net, x = nn.Dense(3), jnp.ones((1, 2))
        >>> ours, flax = jinit.init(key, net, x), net.init(key, x)
        >>> bool(jnp.allclose(ours["params"]["kernel"], flax["params"]["kernel"]))
        True
    """
    _check_arguments(key, model)
    call = ModelCall(model, key, args, model_kwargs)
    rules = as_rules(rules)
    model_forward = forward_pass(
        model, args, model_kwargs, inputs=inputs, forward=forward, rngs=key
    )

    def planned(observed: ObservedModel) -> Initialization:
        plans = plan_init(observed, rules, unmatched, model_forward, layers)
        return Initialization(key, observed, plans, shardings)

    with Progress("jinit.init", progress) as bar, postponing_full_collections():
        bar.stage("tracing")
        try:
            return planned(_trace(call, shardings)).finish(bar)
        except (_CannotTraceError, LoweringError) as error:
            # Under the caller's own `jit` or `vmap`, the init just joins that trace.
            if not is_tracing(key, args, model_kwargs):
                _announce_plain_run(error, call, shardings)
        bar.stage("running", 1)
        observed = tracing.run(call)
        bar.advance()
        return planned(observed).finish(bar)


def _check_arguments(key: Any, model: Any) -> None:
    if not looks_like_key(key) and (looks_like_key(model) or hasattr(key, "init")):
        raise TypeError("The key comes first: jinit.init(key, model, x).")
    keys = key.values() if isinstance(key, Mapping) and key else [key]
    for one_key in keys:
        as_key(one_key)  # raises if it is no key
    if is_built(model):
        raise TypeError(
            f"init needs a Linen module or a function of a key, but got a built "
            f"{type(model).__name__}. Pass its constructor, as in lambda key: "
            "Net(rngs=nnx.Rngs(key)), or use jinit.reinit."
        )


class _CannotTraceError(Exception):
    """No trace can stand in for the model's init."""


def _trace(call: ModelCall, shardings: Any) -> ObservedModel:
    """Traces the model's init, or raises `_CannotTraceError`."""
    if not can_replay():
        raise _CannotTraceError("The engine doesn't work with this version of JAX.")
    if is_tracing(call.key) and (shardings is not None or current_mesh() is not None):
        raise _CannotTraceError("The caller's compiler shards the leaves best.")
    try:
        # Without jit, Flax unrolls a scan and gives its layers other keys.
        with jax.disable_jit(False):
            observed = tracing.trace(call)
    except Exception as error:  # The user's code may fail in any way.
        raise _CannotTraceError from error
    # With shapes for inputs there is no plain run in which the effects could happen.
    if observed.jaxpr.effects and not call.shape_only:
        raise _CannotTraceError("It has side effects.")
    if is_tracing(call.key) and (
        observed.jaxpr.effects or holds_tracer(observed.tree.skeleton)
    ):
        raise _CannotTraceError("The caller's trace needs more of it than its leaves.")
    return observed


def _announce_plain_run(error: Exception, call: ModelCall, shardings: Any) -> None:
    """Says why the init will be run as it is. If its inputs are shapes, it raises."""
    reason = error.__cause__ or error
    if call.shape_only:
        reason.add_note("With arrays in place of shapes, the init needs no trace.")
        raise reason from None
    message = f"Running the model's init as it is: {reason!r}"
    if shardings is not None or current_mesh() is not None:
        warn(message)  # On a mesh, that may need far more memory than was planned for.
    else:
        _log.info(message)


def plan_init(
    observed: ObservedModel,
    rules: Sequence[Rule],
    unmatched: Unmatched,
    forward: ForwardPass | None = None,
    layers: Mapping[str, Param] | None = None,
) -> dict[int, PlannedLeaf]:
    """The plans of the leaves that the rules change, by the leaves' numbers."""
    tree = observed.tree
    params = with_corrections(tree, observed.layers, layers)
    has_rules = rules or any(map(owners_of, params.values()))  # or modules' own
    if has_rules or layers:
        tree.check_paths()
    plans = plan_plain_copy(tree, params, rules, unmatched)
    if plans is None:
        # Reading the computation costs a trace, which is saved if `layers` says all.
        if has_rules and len(layers or ()) < len(params):
            params = with_corrections(tree, with_computation(observed, forward), layers)
        if has_rules:
            params = with_starts(observed, params)
        plans = plan_leaves(tree, params, rules, unmatched)
    return {number: plan for number, plan in plans.items() if plan.draw is not None}


class Initialization:
    """Makes the leaves of an observed init, with plans and shardings applied."""

    def __init__(
        self,
        key: Any,
        observed: ObservedModel,
        plans: Mapping[int, PlannedLeaf],
        shardings: Any,
    ) -> None:
        self._tree, self._plans = observed.tree, plans
        self._values = [leaf.value for leaf in self._tree.leaves]
        # Without plans the key isn't used, and a dict of keys may lack "params".
        self._rule_key = params_key(key if plans else jax.tree.leaves(key)[0])
        self._split = None  # if the init was run as it is
        if observed.jaxpr is not None:
            wanted = set(filter(self._needs_own_value, observed.outputs))
            self._split = _SplitInit(observed, key, wanted)
        self._shardings = placement.requested(self._tree, shardings)
        for number, leaf in enumerate(self._tree.leaves):
            if self._shardings[number] is None:
                self._shardings[number] = self._default_sharding(number, key)
            placement.check_fits(leaf, self._shardings[number])

    def _needs_own_value(self, number: int) -> bool:
        return needs_own_value(self._plans.get(number))

    def _default_sharding(self, number: int, key: Any) -> Any:
        """Where a leaf goes that `shardings=` says nothing about."""
        leaf = self._tree.leaves[number]
        if self._split is None or number not in self._split.shardings:
            # The leaf is an array already. It stays put unless its metadata moves it.
            present = placement.on_devices(placement.own_sharding(leaf.value))
            return placement.declared(leaf, present) or present
        asked_for = self._split.shardings[number]
        return (
            placement.declared(leaf, asked_for)
            or asked_for
            or placement.replicated()
            or placement.beside(jax.tree.leaves(key)[0])
        )

    def jobs(self) -> list[Job]:
        """For a traced init, the jobs of its own values and of the simple draws."""
        assert self._split is not None
        leaves = leaf_draws(self._plans, self._values, self._shardings)
        fresh = [leaf for leaf in leaves if leaf.old is None]
        return self._split.jobs(self._shardings) + draw_jobs(self._rule_key, fresh)

    def finish(self, progress: Progress) -> Any:
        """The model's tree, with every leaf made and in its sharding."""
        made = {}
        if self._split is not None and self._split.traced_keys:
            made = self._split.compute_in_trace()
        elif self._split is not None:
            jobs = self.jobs()
            with jax.enable_x64(self._split.uses_64_bits):
                made = run(jobs, progress)
                for number in self._split.weakly_typed:
                    made[number] = weakly_typed(made[number])
        values = [made.get(number, value) for number, value in enumerate(self._values)]
        # The draws that remain read a checkpoint, or the values that were just made.
        drawn = {number for number in made if not self._needs_own_value(number)}
        leaves = execute(
            self._rule_key, self._plans, values, self._shardings, progress, drawn
        )
        return self._tree.skeleton.fill(leaves)


class _SplitInit:
    """A traced init as a graph, from which the leaves numbered `wanted` can be made.

    Attributes:
        shardings: For each leaf that the init computes, the one it asks for, or None.
        weakly_typed: The wanted leaves that are typed as `jnp.array(1.0)` is.
        traced_keys: Under the caller's trace, the keys by their placeholders.
        uses_64_bits: The setting for its jobs. An init may enable 64 bits for itself.
    """

    def __init__(
        self, observed: ObservedModel, key: Any, wanted: Collection[int]
    ) -> None:
        jaxpr, keys = observed.jaxpr, jax.tree.leaves(key)
        self._leaves = observed.tree.leaves
        self.uses_64_bits = bool(jax.config.jax_enable_x64) or uses_64_bits(jaxpr)
        self._shape_only = list(map(placeholder, jaxpr.in_avals[len(keys) :]))
        self.traced_keys: dict[Value, Any] = {}
        if is_tracing(key):
            key_values = list(map(placeholder, jaxpr.in_avals[: len(keys)]))
            self.traced_keys = dict(zip(key_values, keys, strict=True))
        else:
            key_values = list(map(known, keys, jaxpr.in_avals))
        arguments = key_values + self._shape_only
        # A leaf that a rule replaces is interpreted too, for the sharding it asks for.
        # Known values are computed at once, and away from the mesh.
        eagerly = (
            jax.ensure_compile_time_eval() if self.traced_keys else jax.set_mesh(None)
        )
        with eagerly, jax.enable_x64(self.uses_64_bits):
            values = interpret(jaxpr, arguments, [True] * len(observed.outputs))

        self._values: dict[int, Value] = {}
        self.shardings: dict[int, Any] = {}
        self.weakly_typed: list[int] = []
        outputs = zip(observed.outputs, values, jaxpr.out_avals, strict=True)
        for number, value, aval in outputs:
            self.shardings[number] = _requested_sharding(value, aval)
            if number in wanted:
                self._values[number] = value
                if aval.weak_type:
                    self.weakly_typed.append(number)

    def jobs(self, shardings: Sequence[Any]) -> list[Job]:
        """The jobs that make the wanted leaves, given every leaf's sharding."""
        if self._needs_data(list(self._values.values())):
            paths = (
                self._leaves[number].path
                for number, value in self._values.items()
                if self._needs_data([value])
            )
            raise ValueError(
                f"The initial value of {next(paths)!r} depends on the model's input, "
                "of which only the shape was given. Pass an array."
            )
        merged = with_loops_merged(list(self._values.values()))
        with jax.enable_x64(self.uses_64_bits):
            return jobs_for(dict(zip(self._values, merged, strict=True)), shardings)

    def compute_in_trace(self) -> dict[int, jax.Array]:
        """The wanted leaves, as part of the caller's own `jit` or `vmap`."""
        values = list(self._values.values())
        needs_other_precision = self.uses_64_bits != jax.config.jax_enable_x64
        is_placed = any(self.shardings.values())
        if needs_other_precision or is_placed or self._needs_data(values):
            raise LoweringError("The init needs the context that it was traced in.")
        merged = dict(zip(self._values, with_loops_merged(values), strict=True))
        arrays = compute_in_trace(merged, self.traced_keys)
        for number in self.weakly_typed:
            arrays[number] = weakly_typed(arrays[number])
        return arrays

    def _needs_data(self, values: Sequence[Value]) -> bool:
        """Whether any of these depends on an input that was given as a shape."""
        if not self._shape_only:
            return False
        _, sources = cut(values)
        return not set(sources).isdisjoint(self._shape_only)


def _requested_sharding(value: Value, aval: Any) -> Any:
    """The sharding that the init asks for one of its results, or None."""
    # On Explicit axes the sharding is part of the type.
    sharding = aval.sharding if any(aval.sharding.spec) else value.sharding
    sharding = placement.on_devices(sharding)
    if aval.memory_space != jax.memory.Space.Host:
        return sharding
    default = jax.sharding.make_single_device_sharding(default_device())
    sharding = sharding or placement.replicated() or default
    return sharding.with_memory_kind("pinned_host")
