"""`plan.plot`. The tests read the numbers back from the figure."""

import io
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from scipy import stats

import jinit

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def random(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("f4")


def plotted(tree, rules, **options):
    return jinit.plan(tree, rules, **options).plot(tree)


def texts(panel):
    return [text.get_text() for text in panel.texts]


def outlines(panel):
    return [patch.get_data() for patch in panel.patches if not patch.get_fill()]


def bars(panel):
    return [patch.get_data() for patch in panel.patches if patch.get_fill()]


def test_it_shows_the_weights_the_plan_and_the_singular_values():
    kernel = random(40, 30)
    histogram, spectrum = plotted({"kernel": kernel}, {"*": jinit.normal(0.5)}).axes
    ((shares, edges, _),) = bars(histogram)
    np.testing.assert_allclose(shares, np.histogram(kernel, edges)[0] / kernel.size)
    ((shares, edges, _),) = outlines(histogram)
    np.testing.assert_allclose(
        shares, np.diff(stats.norm.cdf(edges, 0, 0.5)), atol=0.01
    )
    assert texts(histogram)[2] == f"std {kernel.std():.3g}, planned 0.5"
    singular_values = np.linalg.svd(kernel, compute_uv=False)
    np.testing.assert_allclose(spectrum.lines[0].get_ydata(), singular_values, 1e-5)


def test_a_row_shows_only_its_own_gates_and_layers():
    def build(key):
        keys = jax.random.split(key, 2)
        return eqx.filter_vmap(lambda key: eqx.nn.GRUCell(3, 4, False, key=key))(keys)

    shapes = eqx.filter_eval_shape(build, jax.random.key(0))
    weight = random(2, 12, 3)
    cells = eqx.tree_at(lambda cell: cell.weight_ih, shapes, weight)
    chosen = jinit.where("weight_ih", gate="update") & (lambda part: part.index == 1)
    histogram, spectrum = plotted(cells, [(chosen, jinit.ones)]).axes[-2:]
    assert texts(histogram)[0] == "weight_ih [1] [update]"
    singular_values = np.linalg.svd(weight[1, 4:8], compute_uv=False)
    np.testing.assert_allclose(spectrum.lines[0].get_ydata(), singular_values, 1e-5)


@pytest.mark.parametrize(
    ("values", "action", "caption", "has_outline"),
    [
        (np.zeros(3, "f4"), jinit.zeros, "all 0", True),
        (np.float32(1e30), jinit.ones, "all 1e+30", True),
        (np.float32([1, 3]), jinit.keep, "std 1", False),
        (np.float32([1, 3]), jinit.blend(jinit.ones, 1, 1), "std 1", False),
        (np.float32([1, 3]), jinit.copy_from({"w": np.ones(2)}), "std 1", False),
        (np.array([[1, 3]], jnp.bfloat16), jinit.ones, "std 1", True),
        (np.array([[1, 3]], jnp.float8_e4m3fn), jinit.ones, "std 1", True),
        (np.complex64([[1j, -1j]]), jinit.ones, "std 1, re and im", True),
        (np.float32([[1, np.nan]]), jinit.ones, "50% not finite", True),
        (np.float32([np.inf]), jinit.keep, "100% not finite", False),
        (jax.ShapeDtypeStruct((2, 2), "f4"), jinit.ones, "no values", True),
        (jax.ShapeDtypeStruct((2, 2), "f4"), jinit.keep, "no values", False),
    ],
)
def test_unusual_leaves(values, action, caption, has_outline):
    histogram, _ = plotted({"w": values, "empty": random(0, 2)}, {"w": action}).axes
    assert texts(histogram)[2] == caption
    assert bool(outlines(histogram)) == has_outline
    for shares, edges, _ in bars(histogram) + outlines(histogram):
        assert shares.sum() == pytest.approx(1)
        assert (np.diff(edges) > 0).all()


@pytest.mark.slow
def test_a_large_matrix_is_sampled_and_cut():
    table = np.broadcast_to(np.float32(1), (4000, 600))
    action = jinit.blocks([jinit.scaled(jinit.normal(1.0), 2), jinit.zeros])
    histogram, spectrum = plotted({"kernel": table}, {"*": action}).axes
    ((shares, edges, _),) = outlines(histogram)
    expected = (np.diff(stats.norm.cdf(edges, 0, 2)) + np.histogram(0, edges)[0]) / 2
    np.testing.assert_allclose(shares, expected, atol=0.01)
    assert spectrum.get_xlabel().endswith("512, a corner")


def test_a_draw_that_is_too_large_to_make_is_said_to_be():
    shapes = {"kernel": jax.ShapeDtypeStruct((10_000, 10_000), "f4")}
    histogram, _ = plotted(shapes, {"*": jinit.orthogonal()}).axes
    assert texts(histogram)[1:] == [
        "orthogonal(), too large to outline",
        "no values, planned 0.01",
    ]


def test_of_many_rows_it_keeps_the_changed_and_the_large():
    tree = {"w" * size: random(size) for size in range(1, 31)}
    figure = plotted(tree, {"w": jinit.zeros})
    sizes = [len(texts(panel)[0]) for panel in figure.axes if panel.texts]
    assert sizes == [1, *range(8, 31)]
    assert "Left out: 6 of 30 rows" in figure.texts[0].get_text()


def test_a_path_is_not_read_as_a_formula():
    figure = plotted({r"$\nothing{$": random(2)}, {"*": jinit.zeros})
    figure.savefig(io.BytesIO(), format="raw", dpi=20)
    assert texts(figure.axes[0])[0] == r"$\nothing{$"


def test_another_tree_is_refused():
    with pytest.raises(ValueError, match="made for another tree"):
        jinit.plan({"w": random(2)}, []).plot({"w": random(3)})


def test_without_matplotlib_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"jinit\[plot\]"):
        plotted({"w": random(2)}, [])


@pytest.mark.slow
def test_a_notebook_shows_a_plan_and_its_plot_once(monkeypatch):
    nbclient = pytest.importorskip("nbclient")
    nbformat = pytest.importorskip("nbformat")
    monkeypatch.delenv("MPLBACKEND", raising=False)  # a kernel then chooses its own
    cells = [
        "import jinit, numpy; tree = {'w': numpy.ones(2)}",
        "plan = jinit.plan(tree, {'w': 'zeros'}); plan",
        "plan.plot(tree)",
        "plan.plot(tree)",
    ]
    notebook = nbformat.v4.new_notebook(
        cells=list(map(nbformat.v4.new_code_cell, cells))
    )
    nbclient.NotebookClient(notebook).execute()
    kinds = ["text/html", "image/png", "image/png"]
    for cell, kind in zip(notebook.cells[1:], kinds, strict=True):
        (output,) = cell.outputs
        assert kind in output.data
