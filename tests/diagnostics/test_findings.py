import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot
from scipy import special, stats

import jinit

RNG = np.random.default_rng(0)
X = RNG.normal(size=(32, 32)).astype("f4")
SEQUENCES = RNG.normal(size=(4, 8, 32)).astype("f4")
LABELS = RNG.integers(32, size=32)


def noise(*shape, gain=1.0, seed=0):
    values = np.random.default_rng(seed).normal(size=shape)
    return (gain * values / shape[-2] ** 0.5).astype("f4")


def plain(activation):
    def forward(p, x):
        def layer(x, own):
            return activation(x @ own["w"] + own["b"]), None

        return jax.lax.scan(layer, x, p["layers"])[0] @ p["head"]

    return forward


def stack(w, bias=0.0, head=None):
    layers = {"w": w.astype("f4"), "b": bias * noise(len(w), 1, 32)[:, 0]}
    return {"layers": layers, "head": noise(32, 32) if head is None else head}


def norm(x):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def scores_of(own, x):
    return (x @ own["q"]) @ (x @ own["k"]).swapaxes(1, 2) / 32**0.5


def attention(own, x, mask=None):
    weights = jax.nn.softmax(scores_of(own, x), where=mask)
    return weights @ (x @ own["v"]) @ own["o"]


def transformer(p, x, mask=None):
    def block(x, own):
        return norm(x + attention(own, x, mask)), None

    return jax.lax.scan(block, x, p["blocks"])[0] @ p["head"]


def blocks(depth, **gains):
    own = {
        name: noise(depth, 32, 32, gain=gains.get(name, 1), seed=seed)
        for seed, name in enumerate("qkvo")
    }
    return {"blocks": own, "head": noise(32, 32)}


def cross_entropy(logits):
    return -jax.nn.log_softmax(logits)[np.arange(32), LABELS].mean()


def normed_residual(p, x):
    def block(x, own):
        return x + jax.nn.relu(norm(x) @ own["w"] + own["b"]) @ own["down"], None

    return norm(jax.lax.scan(block, x, p["layers"])[0]) @ p["head"]


def with_biases(std):
    params = stack(noise(3, 32, 32), bias=std)
    params["layers"]["down"] = noise(3, 32, 32, seed=1)
    return params


def gated_recurrence(p, x):
    def step(h, row):
        kept = jax.nn.sigmoid(row @ p["gate"]["w"] + p["gate"]["b"])
        return kept * h + (1 - kept) * jnp.tanh(row @ p["new"]), None

    return jax.lax.scan(step, jnp.zeros((4, 32)), x)[0] @ p["head"]


def gated(bias):
    gate = {"w": noise(32, 32, gain=0.3), "b": np.full(32, bias, "f4")}
    return {"gate": gate, "new": noise(32, 32, seed=1), "head": noise(32, 32, seed=2)}


CASES = {
    r"ignores the input.*The biases drown it": (with_biases(60), normed_residual),
    r"ignores the input, which fades at layers\[[2-6]\]": (
        stack(noise(12, 32, 32, gain=0.5), bias=1.0),
        plain(jnp.tanh),
    ),
    r"chaotic from layers\[\d\] on": (
        stack(noise(24, 32, 32, gain=3)),
        plain(jnp.tanh),
    ),
    r"units of layers\[0\] are copies": (
        stack(np.full((3, 32, 32), 0.03), head=np.full((32, 32), 0.03, "f4")),
        plain(jnp.tanh),
    ),
    r"features collapse at layers\[[0-2]\]": (
        stack(abs(noise(6, 32, 32, gain=0.22))),
        plain(jax.nn.relu),
    ),
    r"tokens collapse at blocks/v\[[1-4]\]": (blocks(8, v=30), transformer),
    r"attention after blocks/q\[0\] saturates": (blocks(2, q=5, k=5), transformer),
    r"first loss is .* shrinking head": (
        stack(noise(2, 32, 32), head=noise(32, 32, gain=100)),
        plain(jnp.tanh),
    ),
}


@pytest.mark.parametrize("message", CASES)
def test_a_finding_names_its_layer_and_its_fix_clears_it(message, key):
    params, forward = CASES[message]
    x = SEQUENCES if forward is transformer else X
    options = {"forward": forward, "loss": cross_entropy if "loss" in message else None}
    report = jinit.diagnose(params, x, **options)
    found = re.search(rf"(?m)^The .*{message}.*recipes\.auto\(\)", report.verdict)
    assert found, report.verdict
    assert not report.ok
    layers = jinit.describe(params, x, forward=forward)
    fixed = jinit.reinit(key, params, jinit.recipes.auto(), layers=layers)
    report = jinit.diagnose(fixed, x, **options)
    assert report.ok, report.verdict


@pytest.mark.parametrize(
    ("bias", "message"),
    [
        (10, "The signal vanishes before head"),
        (-2, r"The gradient fades over the steps: at gate .* about [3-6] of 64"),
        (0.7, r"No signal .*\nNote: The gradient fades over the steps"),
        (3.2, r"No signal [^\n]*$"),
    ],
)
def test_a_recurrence_must_take_its_input_in_and_keep_it(bias, message):
    x = np.random.default_rng(1).normal(size=(64, 4, 32)).astype("f4")
    report = jinit.diagnose(gated(bias), x, forward=gated_recurrence)
    assert re.match(message, report.verdict), report.verdict
    assert report.ok == message.startswith("No signal")


def member(p, x):
    return jnp.tanh(x @ p["up"]) @ p["head"]


def stacked(p, x):
    return jax.vmap(member, (0, None))(p["members"], x)


def separate(p, x):
    return [member(jax.tree.map(lambda w, n=n: w[n], p["members"]), x) for n in (0, 1)]


def as_experts(p, x):
    return jnp.einsum("be,ebd->bd", jax.nn.softmax(x @ p["router"]), stacked(p, x))


@pytest.mark.parametrize(
    ("forward", "can_part"),
    [
        (stacked, False),
        (lambda p, x: stacked(p, x).mean(0), False),
        (separate, False),
        (as_experts, True),
    ],
)
def test_equal_members_are_a_fault_unless_a_router_parts_them(forward, can_part):
    members = {"up": noise(2, 32, 32), "head": noise(2, 32, 32, seed=1)}
    params = {"members": members, "router": noise(32, 2)}
    assert jinit.diagnose(params, X, forward=forward).ok
    params["members"] = {name: w[[0, 0]] for name, w in members.items()}
    report = jinit.diagnose(params, X, forward=forward)
    assert report.ok == can_part, report.verdict
    assert can_part or "members of the ensemble are copies" in report.verdict


def respelled(p, x):
    """`transformer`, with its softmax, its join and its norm written otherwise."""

    def block(x, own):
        weights = jnp.exp2(scores_of(own, x) / np.log(2, dtype="f4"))
        weights /= weights.sum(-1, keepdims=True)
        x = jnp.stack([x, weights @ (x @ own["v"]) @ own["o"]]).sum(0)
        return x / jnp.sqrt(jnp.einsum("btd,btd->bt", x, x) / 32)[..., None], None

    return jax.lax.scan(block, x, p["blocks"])[0] @ p["head"]


def test_another_spelling_gives_the_same_report():
    usual, other = (
        jinit.diagnose(blocks(2, q=2), SEQUENCES, forward=forward).records()
        for forward in (transformer, respelled)
    )
    for field in ("std", "grad_std", "stream", "share", "entropy"):
        # None becomes NaN, which must be in the same places.
        expected, actual = (
            np.array([record[field] for record in records], float)
            for records in (usual, other)
        )
        np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_a_doubt_is_a_note():
    params = stack(noise(2, 32, 32), head=noise(32, 32, gain=15))
    report = jinit.diagnose(params, X, forward=plain(jnp.tanh), loss=cross_entropy)
    assert report.ok
    assert "\nNote: The first loss is" in report.verdict


def class_token(p, x):
    x = jnp.concatenate([jnp.broadcast_to(p["token"], (4, 1, 32)), x], 1)
    return (x + p["gate"] * attention(p, norm(x)))[:, 0] @ p["head"]


def long_recurrence(p, x):
    def step(h, row):
        return h @ p["recurrent"] + row @ p["input"], None

    return jax.lax.scan(step, jnp.zeros((4, 32)), x)[0] @ p["head"]


ONE_BLOCK = {name: w[0] for name, w in blocks(1)["blocks"].items()}
HEALTHY = {
    "one number as the input": (
        stack(noise(2, 32, 32)) | {"first": noise(1, 32)},
        np.linspace(-0.3, 0.3, 32, dtype="f4")[:, None],
        lambda p, x: plain(jnp.tanh)(p, x @ p["first"]),
    ),
    "one example": (stack(noise(2, 32, 32)), X[0], plain(jnp.tanh)),
    "a small head behind a log-softmax": (
        stack(noise(2, 32, 32), head=noise(32, 32, gain=1e-4)),
        X,
        lambda p, x: jax.nn.log_softmax(plain(jnp.tanh)(p, x)),
    ),
    "a class token behind a layer scale": (
        ONE_BLOCK
        | {"token": X[None, :1], "gate": np.full(32, 1e-6, "f4"), "head": noise(32, 8)},
        SEQUENCES,
        class_token,
    ),
    "a long recurrence": (
        {"recurrent": np.eye(32, dtype="f4"), "input": noise(32, 32), "head": X / 32},
        RNG.normal(size=(1000, 4, 32)).astype("f4"),
        long_recurrence,
    ),
    "a few huge units": (
        stack(noise(2, 32, 32) * np.where(np.arange(32), 1, 3000)),
        X,
        plain(norm),
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_what_only_looks_like_a_fault_passes(name):
    params, x, forward = HEALTHY[name]
    report = jinit.diagnose(params, x, forward=forward)
    assert report.ok, report.verdict


@pytest.mark.slow
def test_the_gradient_behind_zeros_is_checked_as_it_will_flow():
    def with_gates(p, x):
        def block(x, own):
            gate = jnp.tanh(X) @ own["gate"]
            return x + gate * (jax.nn.gelu(norm(x) @ own["up"]) @ own["down"]), None

        return norm(jax.lax.scan(block, x, p["blocks"])[0]) @ p["head"]

    own = {"up": noise(3, 32, 32), "down": noise(3, 32, 32, seed=1)}
    params = {"blocks": own | {"gate": 0 * own["up"]}, "head": 0 * X}
    report = jinit.diagnose(params, X, forward=with_gates)
    assert report.ok
    assert "9 of them was checked as it will flow" in report.verdict
    assert "could not" not in report.verdict
    hidden = stack(noise(12, 32, 32), head=0 * X)
    report = jinit.diagnose(hidden, X, forward=plain(jax.nn.sigmoid))
    assert "gradient vanishes" in report.verdict


@pytest.mark.slow
def test_streams_shares_and_entropies_are_those_of_a_pass_by_hand():
    params, mask = blocks(2, q=2), np.tri(8, dtype=bool)
    report = jinit.diagnose(params, SEQUENCES, mask, forward=transformer)
    records = {record["name"]: record for record in report.records()}
    x = SEQUENCES
    for n in range(2):
        own = {name: w[n] for name, w in params["blocks"].items()}
        weights = special.softmax(np.where(mask, scores_of(own, x), -np.inf), -1)
        entropy = stats.entropy(weights, axis=-1).mean() / np.log(mask.sum(1)).mean()
        branch = weights @ x @ own["v"] @ own["o"]
        share = np.mean(branch**2) / np.mean(branch**2 + x**2)
        query, output = records[f"blocks/q[{n}]"], records[f"blocks/o[{n}]"]
        np.testing.assert_allclose(
            [query["entropy"], output["share"], output["stream"]],
            [entropy, share, np.mean((x + branch) ** 2) ** 0.5],
            rtol=1e-4,
        )
        x = np.asarray(norm(x + branch))
    assert records["head"]["stream"] is None
    assert str(report).splitlines()[0].split()[-3:] == ["stream", "share", "entropy"]
    figure = report.plot()
    figure.canvas.draw()
    entropies = [records[f"blocks/q[{n}]"]["entropy"] for n in range(2)]
    assert list(figure.axes[4].lines[0].get_ydata()) == entropies
    pyplot.close(figure)


def test_tied_scores_do_not_hide_a_saturated_attention():
    params, twice = blocks(1, q=1000, k=1000), np.tile(SEQUENCES, (1, 4, 1))
    (record, *_) = jinit.diagnose(params, twice, forward=transformer).records()
    # Each query sees the four copies of one key, among 32.
    assert record["entropy"] == pytest.approx(np.log(4) / np.log(32), abs=0.05)


def test_the_advice_tells_a_large_input_from_large_weights():
    def verdict(x, first):
        def forward(p, x):
            return jnp.tanh(x @ p["first"]) @ p["head"]

        params = {"first": first, "head": noise(32, 32)}
        return jinit.diagnose(params, x, forward=forward).verdict

    assert "saturates" in (raw := verdict(50 * X, noise(32, 32)))
    assert "Scale the input" in raw
    assert "explodes at first" in (heavy := verdict(X, noise(32, 32, gain=500)))
    assert "Scale the input" not in heavy


@pytest.mark.parametrize(("fill", "cause"), [(0, "are zero"), (0.5, "give 0.5")])
def test_a_constant_table_is_blamed_on_neither_the_batch_nor_the_scale(fill, cause):
    params = {name: np.full((32, 32), fill, "f4") for name in ("table", "head")}
    report = jinit.diagnose(
        params, LABELS, forward=lambda p, x: p["table"][x] @ p["head"]
    )
    assert re.search(f"vanishes at table: .*{cause}", report.verdict)
    assert "lsuv" not in report.verdict


def test_a_sum_of_the_routers_losses_is_no_stream():
    def routed(p, x):
        balance = 0
        for n in range(2):
            shares = jax.nn.softmax(norm(x) @ p["router"][n])
            x = x + shares[:, :1] * (jax.nn.relu(norm(x) @ p["up"][n]) @ p["down"][n])
            balance += (shares.mean(0) ** 2).sum()
        return x, balance

    params = {name: noise(2, 32, 32) for name in ("router", "up", "down")}
    records = jinit.diagnose(params, X, forward=routed).records()
    assert [each["name"] for each in records if each["stream"]] == [
        "down[0]",
        "down[1]",
    ]
