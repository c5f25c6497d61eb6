"""`plan` and `reinit`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import jax

from jinit._apply.execution import carry_out
from jinit._apply.moments import reset_moments
from jinit._apply.planning import Unmatched, plan_leaves
from jinit._apply.plot import plot_plan
from jinit._apply.statistics import Statistics
from jinit._core.errors import bullets
from jinit._display.table import Table, Tabular
from jinit._frameworks.registry import is_definition
from jinit._frameworks.walk import PARAMETER, STATISTIC
from jinit._model.describe import read_built
from jinit._model.reading import read_params, with_corrections
from jinit._model.tree import Tree
from jinit._params.param import Param, without_owners
from jinit._random.keys import looks_like_key, params_key
from jinit._rules.planned import PlannedLeaf, PlannedPart
from jinit._rules.rules import Rules, as_rules, whole_recipe_in
from jinit._rules.table import plan_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_Tree = TypeVar("_Tree")


class Plan(Tabular, Mapping[str, tuple[PlannedPart, ...]]):
    """What some rules do to a tree. It prints as a table.

    It maps each path to its parts, most often one. A part has `param`, `rule`,
    `action`, `changes`, `source`, `fan_in`, `fan_out` and the expected `std`.
    """

    def __init__(self, tree: Tree, plans: Mapping[int, PlannedLeaf]) -> None:
        self._tree, self._plans = tree.without_values(), plans
        self._parts: dict[str, tuple[PlannedPart, ...]] = {}
        for planned in plans.values():
            self._parts |= dict.fromkeys(planned.paths, planned.parts)

    def __getitem__(self, path: str) -> tuple[PlannedPart, ...]:
        return self._parts[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def _table(self) -> Table:
        return plan_table(planned_leaves(self))

    @property
    def mask(self) -> Any:
        """The tree with True for each leaf that changes, even in part, else False.

        For an NNX module it is a `State` of the parameters, as the optimizer has.
        """
        changes = [False] * len(self._tree.leaves)
        for number, planned in self._plans.items():
            changes[number] = planned.draw is not None
        return self._tree.skeleton.overlay(changes, False)

    def apply(
        self,
        key: jax.Array | Mapping[str, jax.Array],
        tree: _Tree,
        *,
        shardings: Any = None,
    ) -> _Tree:
        """Carries this plan out.

        Args:
            key: As for `reinit`.
            tree: A tree with the paths, shapes and dtypes that were planned for.
            shardings: As for `reinit`.

        Returns:
            A new tree of the same type.
        """
        key = params_key(key)
        flat = _flatten(tree)
        return cast(_Tree, carry_out(key, flat, self._aligned(flat), shardings))

    def reset(self, state: _Tree, fresh: Any = None) -> _Tree:
        """Restarts an optimizer for exactly the entries that this plan changes.

        That may be one gate of a cell, one layer of a stack or one row of a table.
        They go on much as under a new optimizer. Step counts and all other entries
        stay. What can't be restarted is an error.

        Args:
            state: An Optax state, however it is chained, masked or wrapped. Or what
                holds one or several, such as a `TrainState` or an `nnx.Optimizer`.
            fresh: `tx.init` of the new parameters. It is needed where a state doesn't
                start at zero, as Rprop's and Adagrad's, and `state` holds no `tx`.

        Returns:
            A new state of the same type, with the same shardings.

        Examples:
            >>> import optax
            >>> params, adam = {"a": jnp.ones(1), "b": jnp.ones(1)}, optax.adam(0.1)
            >>> _, state = adam.update(params, adam.init(params))
            >>> jinit.plan(params, {"a": jinit.normal()}).reset(state)[0].mu
            {'a': Array([0.], dtype=float32), 'b': Array([0.1], dtype=float32)}
        """
        return cast(_Tree, reset_moments(state, fresh, self._plans, self._tree))

    def plot(self, tree: Any) -> "Figure":
        """For each row, the weights against the plan, and their singular values.

        It needs the extra `plot`. Of over 24 rows it shows a sample, and says so.

        Args:
            tree: A tree that was planned for, fresh or trained. With shapes in place
                of values, only the planned distributions show.

        Returns:
            A Matplotlib figure.
        """
        flat = _flatten(tree)
        return plot_plan(self._aligned(flat), flat)

    def _aligned(self, tree: Tree) -> dict[int, PlannedLeaf]:
        """The plans by the leaf numbers of `tree`, which must match the plan."""
        plans = self._plans.values()
        unseen = {(plan.param.path, plan.is_statistic): plan for plan in plans}
        aligned, problems = {}, []
        for number, leaf in enumerate(tree.leaves):
            if leaf.is_transient:
                continue
            planned = unseen.pop((leaf.path, leaf.purpose != PARAMETER), None)
            if planned is not None:
                aligned[number] = planned
                expected = planned.param
                if (leaf.shape, leaf.dtype) != (expected.shape, expected.dtype):
                    problems.append(
                        f"{leaf.path}: {leaf.dtype}{leaf.shape}, but planned as "
                        f"{expected.dtype}{expected.shape}"
                    )
            elif leaf.purpose == PARAMETER:
                problems.append(f"{leaf.path}: not in the plan")
        # An average of the weights may hold no statistics, and then needs none.
        has_statistics = any(leaf.purpose == STATISTIC for leaf in tree.leaves)
        for path, is_statistic in unseen:
            if has_statistics or not is_statistic:
                problems.append(f"{path}: not in the tree")
        if problems:
            raise ValueError(
                "This plan was made for another tree. Call jinit.plan on this one."
                + bullets(problems, 10)
            )
        return aligned


def planned_leaves(plan: Plan) -> list[PlannedLeaf]:
    """What a plan does to each parameter, and to each statistic that it changes."""
    return list(plan._plans.values())


def _flatten(tree: Any) -> Tree:
    """The leaves of `tree`, or an error for what is often passed in its place."""
    if is_definition(tree):
        raise TypeError(
            "A Linen module holds no parameters. Pass its variables, or write "
            "jinit.init(key, model, x, rules=rules)."
        )
    flat = Tree(tree)
    if not flat.leaves and (jax.tree.leaves(tree) or tree is None):
        raise TypeError(
            f"The tree, a {type(tree).__name__}, holds no arrays. The order is "
            "reinit(key, tree, rules), and plan(tree, rules)."
        )
    if looks_like_key(tree):
        raise TypeError(
            "The tree is a PRNG key. The order is reinit(key, tree, rules), and plan "
            "takes no key: plan(tree, rules)."
        )
    return flat


def _plan_tree(
    model: Any,
    rules: Rules,
    inputs: Sequence[Any] | None,
    forward: Callable[..., Any] | None,
    layers: Mapping[str, Param] | None,
    unmatched: Unmatched,
    statistics: Statistics | None,
) -> tuple[Tree, dict[int, PlannedLeaf]]:
    """The flattened model, and what the rules do to its leaves, by their numbers."""
    tree, rules = _flatten(model), as_rules(rules)
    if inputs is None and forward is None:
        params = read_params(tree, layers)
    else:
        params = read_built(model, tree, inputs, forward)
        params = with_corrections(tree, params, layers)
    if rules and not whole_recipe_in(rules):
        # These rules name what is to change. The modules' would wipe trained weights.
        params = {path: without_owners(param) for path, param in params.items()}
    return tree, plan_leaves(tree, params, rules, unmatched, statistics)


def plan(
    tree: Any,
    rules: Rules,
    *,
    inputs: Sequence[Any] | None = None,
    forward: Callable[..., Any] | None = None,
    layers: Mapping[str, Param] | None = None,
    unmatched: Unmatched = "keep",
    statistics: Statistics | None = None,
) -> Plan:
    """What `reinit` would do, with nothing allocated.

    Args:
        tree: As for `reinit`. Shapes will do.
        rules: As for `reinit`.
        inputs: As for `reinit`.
        forward: As for `reinit`.
        layers: As for `reinit`.
        unmatched: As for `reinit`.
        statistics: As for `reinit`.

    Returns:
        A `Plan`, which prints as a table.

    Examples:
        >>> params = {"kernel": jax.ShapeDtypeStruct((8, 4), jnp.float32)}
        >>> (part,) = jinit.plan(params, {"kernel": jinit.he_normal()})["kernel"]
        >>> part.fan_in, round(part.std, 6)
        (8, 0.5)
    """
    return Plan(
        *_plan_tree(tree, rules, inputs, forward, layers, unmatched, statistics)
    )


def reinit(
    key: jax.Array | Mapping[str, jax.Array],
    tree: _Tree,
    rules: Rules,
    *,
    inputs: Sequence[Any] | None = None,
    forward: Callable[..., Any] | None = None,
    layers: Mapping[str, Param] | None = None,
    shardings: Any = None,
    unmatched: Unmatched = "keep",
    statistics: Statistics | None = None,
) -> _Tree:
    """A new tree whose parameters are initialized by rules. `tree` is left untouched.

    Dtypes, shardings, metadata boxes and ties survive. A leaf's values depend on the
    key and on its own path, and on no other leaf.

    Only what the rules name changes. Modules' own `init_rules()` apply beside a recipe
    for the whole model, or if `rules` is empty.

    Args:
        key: A PRNG key, or a dict of keys with the entry "params".
        tree: Linen variables or params, a `TrainState`, an NNX module or `State`, an
            Equinox module, Haiku params, or plain containers of arrays or shapes.
        rules: `Rule`s or `(selector, action)` pairs, or a dict. The first match wins.
        inputs: A tuple of the model's inputs, or of their shapes. Rules then know its
            computation. A tree that can't be called needs `forward` too.
        forward: `forward(tree, *inputs)`. A Linen module's `apply` will do, also for
            bare params.
        layers: Some or all of what `describe` returns, corrected by `Param.replace`.
        shardings: A tree of shardings or a prefix of one, in place of the leaves' own.
        unmatched: "keep" parameters that no rule matches, or raise an "error".
        statistics: By default, a norm's running statistics restart if its scale is
            drawn anew. "reset" restarts them if any of its parameters changes, and
            "keep" never. Those that `copy_from` finds are copied.

    Returns:
        A tree of the same type.

    Examples:
        >>> params = {"head": {"kernel": jnp.ones((2, 1)), "bias": jnp.ones(1)}}
        >>> jinit.reinit(key, params, [("**/bias", jinit.zeros)])["head"]["bias"]
        Array([0.], dtype=float32)
    """
    if not looks_like_key(key) and looks_like_key(tree):
        raise TypeError("The key comes first: reinit(key, tree, rules).")
    key = params_key(key)
    flat, plans = _plan_tree(
        tree, rules, inputs, forward, layers, unmatched, statistics
    )
    return cast(_Tree, carry_out(key, flat, plans, shardings))
