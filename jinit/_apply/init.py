"""`init`: a model's own initialization, sooner, with rules and shardings on top."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jinit._apply import placement
from jinit._apply.drawing import draw_jobs, normal_job
from jinit._apply.execution import execute, needs_own_value
from jinit._apply.planning import Unmatched, plan_leaves, plan_plain_copy
from jinit._apply.splitting import NeedsDataError, Split
from jinit._apply.zero_starts import filled_zeros
from jinit._checkpoints.copying import CopyFrom
from jinit._core.sharding import current_mesh
from jinit._display.progress import Progress
from jinit._display.warnings import warn
from jinit._engine.ahead import compiling_ahead, default_kernel_job
from jinit._engine.compiler import LoweringError
from jinit._engine.jobs import Job
from jinit._engine.runner import run
from jinit._frameworks.registry import is_definition
from jinit._jax.jaxprs import weakly_typed
from jinit._jax.tracers import is_tracing
from jinit._model import tracing
from jinit._model.calling import ModelCall
from jinit._model.forward import ForwardPass, forward_pass, with_computation
from jinit._model.reading import with_corrections
from jinit._model.tracing import ObservedModel, is_built, with_zero_starts
from jinit._params.param import Param, owners_of
from jinit._random.keys import as_key, looks_like_key, params_key
from jinit._rules.rules import Rule, Rules, as_rules

_log = logging.getLogger("jinit")


class _UnsplittableError(Exception):
    pass


class Initialization:
    """An observed init, with the rules decided and the shardings settled."""

    def __init__(
        self,
        key: Any,
        observed: ObservedModel,
        rules: Sequence[Rule],
        shardings: Any,
        unmatched: Unmatched,
        forward: ForwardPass | None = None,
        layers: Mapping[str, Param] | None = None,
    ) -> None:
        self._key, self._observed, self._tree = key, observed, observed.tree
        params = with_corrections(self._tree, observed.layers, layers)
        has_rules = rules or any(map(owners_of, params.values()))
        if has_rules or layers:
            self._tree.check_paths()
        plans = plan_plain_copy(self._tree, params, rules, unmatched)
        if plans is None:
            if has_rules and len(layers or ()) < len(params):
                params = with_computation(observed, forward)
                params = with_corrections(self._tree, params, layers)
            if has_rules:
                params = with_zero_starts(observed, params)
            plans = plan_leaves(self._tree, params, rules, unmatched)
        if note := filled_zeros(self._tree, plans):
            warn(note)
        self._plans = {n: each for n, each in plans.items() if each.draw is not None}
        self._rule_key = params_key(key) if self._plans else None
        self._requested = placement.requested(self._tree, shardings)

    def _targets(self, traced: Mapping[int, Any]) -> list[Any]:
        """Each leaf's sharding. `traced` has an entry for each leaf still to make."""
        key_device = (
            placement.own_sharding(jax.tree.leaves(self._key)[0]) if traced else None
        )
        if key_device is not None and len(key_device.device_set) > 1:
            key_device = placement.replicated(getattr(key_device, "mesh", None))
        targets = []
        for number, leaf in enumerate(self._tree.leaves):
            options = [self._requested[number]]
            if options[0] is None:
                own = (
                    traced[number]
                    if number in traced
                    else placement.on_devices(placement.own_sharding(leaf.value))
                )
                options += [placement.declared(leaf, own), own]
                if number in traced:
                    options += [placement.replicated(), key_device]
            targets.append(placement.first_given(leaf, *options))
        return targets

    def as_run(self, progress: Progress) -> Any:
        """Finishes a model that was initialized the plain way."""
        values = [leaf.value for leaf in self._tree.leaves]
        targets = self._targets({})
        return self._tree.skeleton.fill(
            execute(self._rule_key, self._plans, values, targets, progress)
        )

    def jobs(self) -> dict[tuple[int, ...], Job]:
        """Everything that can be made at once, by the leaves that each job makes."""
        wanted = {
            n for n in self._observed.outputs if needs_own_value(self._plans.get(n))
        }
        with _or_unsplittable():
            self._split = Split(self._observed, self._key, wanted)
        self._shardings = self._targets(self._split.shardings)
        with _or_unsplittable():
            jobs = self._split.jobs(dict(enumerate(self._shardings)))
        fresh = {
            n: each for n, each in self._plans.items() if not needs_own_value(each)
        }
        if self._rule_key is not None:
            drawn = draw_jobs(
                self._rule_key, fresh, [None] * len(self._shardings), self._shardings
            )
            jobs |= {(number,): job for number, job in drawn.items()}
        return jobs

    def by_parts(self, progress: Progress) -> Any:
        jobs = self.jobs()
        every = list(jobs.values())
        values = [leaf.value for leaf in self._tree.leaves]
        try:
            with self._split.precision():
                results = run(every, progress)
        except LoweringError as error:
            raise _UnsplittableError from error
        for numbers, arrays in zip(jobs, results, strict=True):
            for number, array in zip(numbers, arrays, strict=True):
                values[number] = array
        with _or_unsplittable(), self._split.precision():
            for number in self._split.weak:
                values[number] = weakly_typed(values[number])
        drawn = {n for n, each in self._plans.items() if not needs_own_value(each)}
        return self._tree.skeleton.fill(
            execute(
                self._rule_key, self._plans, values, self._shardings, progress, drawn
            )
        )


@contextlib.contextmanager
def _or_unsplittable() -> Iterator[None]:
    """Any failure means running the init as it is, and `init` logs its cause."""
    try:
        yield
    except NeedsDataError:
        raise
    except Exception as error:
        raise _UnsplittableError from error


def _likeliest(model: Any, rules: Sequence[Rule]) -> Callable[[], Job] | None:
    """The kind of leaf to expect. What a plain function draws can't be guessed."""
    if any(isinstance(rule.action, CopyFrom) for rule in rules):
        return None
    if any(rule.fallback for rule in rules):
        return normal_job
    return default_kernel_job if is_definition(model) and not rules else None


def _check_arguments(key: Any, model: Any) -> None:
    if not looks_like_key(key) and (looks_like_key(model) or hasattr(key, "init")):
        raise TypeError("The key comes first: jinit.init(key, model, x).")
    for each in key.values() if isinstance(key, Mapping) and key else [key]:
        as_key(each)
    if is_built(model):
        raise TypeError(
            f"init needs a Linen module or a function of a key, but got a built "
            f"{type(model).__name__}. Pass its constructor, as in lambda key: "
            "Net(rngs=nnx.Rngs(key)), or use jinit.reinit."
        )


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
    call, rules = ModelCall(model, key, args, model_kwargs), as_rules(rules)
    how = forward_pass(
        model, args, model_kwargs, inputs=inputs, forward=forward, rngs=key
    )
    options = (rules, shardings, unmatched, how, layers)
    is_traced = is_tracing(key, args, model_kwargs)
    guess = None if is_traced or shardings is not None else _likeliest(model, rules)
    with Progress("jinit.init", progress) as bar, compiling_ahead(guess):
        bar.stage("tracing")
        if not is_traced:
            try:
                # Without jit, Flax unrolls a scan and gives its layers other keys.
                with _or_unsplittable(), jax.disable_jit(False):
                    observed = tracing.trace(call)
                if observed.jaxpr.effects and not call.shape_only:
                    raise _UnsplittableError("It has side effects.")
                return Initialization(key, observed, *options).by_parts(bar)
            except _UnsplittableError as error:
                reason = error.__cause__ or error
                if call.shape_only:
                    reason.add_note(
                        "With arrays in place of shapes, the init needs no trace."
                    )
                    raise reason from None
                # On a mesh that may need much more memory than was planned for.
                is_sharded = shardings is not None or current_mesh() is not None
                say = warn if is_sharded else _log.info
                say(f"Running the model's init as it is: {reason!r}")
        bar.stage("running", 1)
        observed = tracing.run(call)
        bar.advance()
        return Initialization(key, observed, *options).as_run(bar)
