"""Prints a Markdown table of every section, or of those named: `make bench ARGS=warm`.

Each measurement runs in a process of its own, one at a time. This one never imports
JAX, so it holds none of an accelerator's memory. To add rows, write a `@section`.
"""

import argparse
import importlib.metadata
import json
import os
import pathlib
import platform
import re
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

ROUNDS = int(os.environ.get("ROUNDS", 3))  # of each cold init and load
SECTIONS: dict[str, Callable[[], None]] = {}
# JAX would take three quarters of a GPU at once, and leave too little for PyTorch.
ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}


def section(function: Callable[[], None]) -> Callable[[], None]:
    SECTIONS[function.__name__] = function
    return function


def run(module: str, *args: str) -> Any:
    print(f"Running {module} {' '.join(args)}", file=sys.stderr)
    command = [sys.executable, "-m", f"benchmarks.{module}", *args]
    return json.loads(subprocess.check_output(command, env=ENVIRONMENT))


def medians(rounds: list[dict[str, float]]) -> dict[str, float]:
    return {
        what: statistics.median(each[what] for each in rounds) for what in rounds[0]
    }


def row(work: str, ours: str, theirs: str, ratio: float) -> None:
    print(f"| {work} | {ours} | {theirs} | {ratio:.2f}× |", flush=True)


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.5 else f"{1000 * seconds:.3g} ms"


def cold(model: str, title: str) -> None:
    rounds: dict[str, list[Any]] = {}
    for turn in range(ROUNDS):
        # Flax's two ways take most of the time, so only the faster one runs again.
        slow = ["flax", "flax_jit"] if turn % 2 == 0 else []
        if turn:
            slow = sorted(slow, key=lambda way: rounds[way][0]["seconds"])[:1]
        for method in (*slow, "jinit", "jinit_rules", "floor"):
            rounds.setdefault(method, []).append(run("cold", model, method))
    found = {method: medians(each) for method, each in rounds.items()}
    seconds = {method: each["seconds"] for method, each in found.items()}
    shown = {method: duration(each) for method, each in seconds.items()}
    best = min(seconds["flax"], seconds["flax_jit"])
    flax = f"`init` {shown['flax']}, `jit(init)` {shown['flax_jit']}"
    for method, label in (("jinit", "no rules"), ("jinit_rules", "its recipe")):
        row(f"Cold init, {title}, {label}", shown[method], flax, best / seconds[method])
    ours, again = seconds["jinit"], found["jinit"]["again"]
    floor = f"a trace and a plain fill {shown['floor']}"
    row(f"Over the floor, {title}", shown["jinit"], floor, ours / seconds["floor"])
    first = f"the first {shown['jinit']}"
    row(
        f"A second init with another key, {title}", duration(again), first, again / ours
    )
    if model == "gpt2":
        memory = {method: f["memory"] / f["bytes"] for method, f in found.items()}
        row(
            f"Peak added memory over the parameters' bytes, {title}",
            f"{memory['jinit']:.2f}×, with its recipe {memory['jinit_rules']:.2f}×",
            f"`init` {memory['flax']:.2f}×, `jit(init)` {memory['flax_jit']:.2f}×",
            max(memory["jinit"], memory["jinit_rules"]),
        )


@section
def gpt2() -> None:
    cold("gpt2", "GPT-2 124M")


@section
def resnet50() -> None:
    cold("resnet50", "ResNet-50")


def faster_own_way(name: str) -> Any:
    """Of eager and `jit`. The likelier one goes first, and sets the other's limit."""
    first, second = ("jit", "eager") if name.startswith("Haiku") else ("eager", "jit")
    found = [run("against_own", name, first)]
    try:
        found.append(run("against_own", name, second, f"{found[0]['seconds']:.3f}"))
    except subprocess.CalledProcessError as error:
        if error.returncode != -signal.SIGALRM:
            raise
    return min(found, key=lambda each: each["seconds"])


@section
def odd() -> None:
    """Against the faster of eager and `jit`, over inits that are awkward to cut up."""
    ours, theirs = {}, {}
    for name in run("against_own"):
        ours[name] = run("against_own", name, "jinit")
        theirs[name] = faster_own_way(name)
        print(f"  jinit {ours[name]}\n  its own {theirs[name]}", file=sys.stderr)
    speed = {name: theirs[name]["seconds"] / ours[name]["seconds"] for name in ours}
    slowest = min(speed, key=speed.__getitem__)
    for name, work in (
        (
            slowest,
            f"Cold init, the worst of {len(ours)} odd and stock inits: {slowest}",
        ),
        ("Haiku MobileNetV1", "Cold init, Haiku's MobileNetV1 in training"),
    ):
        mine, other = (duration(each[name]["seconds"]) for each in (ours, theirs))
        row(work, mine, f"the faster of eager and `jit` {other}", speed[name])
    size = {name: ours[name]["memory"] / theirs[name]["memory"] for name in ours}
    name = max(size, key=size.__getitem__)
    mine, other = (f"{each[name]['memory'] / 2**20:.0f} MiB" for each in (ours, theirs))
    work = f"Peak added memory, the worst of those inits: {name}"
    row(work, mine, f"the faster of eager and `jit` {other}", size[name])


@section
def loading() -> None:
    methods = ("read", "trace", "looped", "scanned")
    with tempfile.TemporaryDirectory() as folder:
        run("loading", "write", folder)
        rounds = [
            {m: run("loading", m, folder) for m in methods} for _ in range(ROUNDS)
        ]
    read, trace, *loads = (medians([each[m] for each in rounds]) for m in methods)
    theirs = "safetensors and `device_put`"
    floor = (
        f"{theirs} {duration(read['seconds'])}, the trace {duration(trace['seconds'])}"
    )
    for method, ours in zip(methods[2:], loads, strict=True):
        ratio = ours["seconds"] / (read["seconds"] + trace["seconds"])
        row(f"Loading GPT-2 124M, {method}", duration(ours["seconds"]), floor, ratio)
        row(
            f"Peak added memory over the parameters' bytes, loading GPT-2, {method}",
            f"{ours['memory']:.2f}×",
            f"{theirs} {read['memory']:.2f}×",
            ours["memory"],
        )


@section
def warm() -> None:
    for name, times in run("warm", "samplers").items():
        work, ours = f"Warm {name}", times["jinit"]
        shown, theirs = duration(ours), f"JAX {duration(times['jax'])}"
        is_elementwise = not name.startswith("orthogonal")
        if is_elementwise:
            shown += f", {times['scratch']} B scratch"
            theirs += f"; a plain fill {duration(times['fill'])}"
        row(work, shown, theirs, times["jax"] / ours)
        if is_elementwise and "torch" in times:
            torch = times["torch"]
            row(work, duration(ours), f"PyTorch {duration(torch)}", torch / ours)


@section
def trees() -> None:
    seconds = run("warm", "trees")
    for call in ("plan", "reinit"):
        small, large = (seconds[f"{call} {leaves}"] for leaves in (1000, 10000))
        row(
            f"`{call}`, 10,000 leaves",
            duration(large),
            f"1,000 leaves {duration(small)}",
            large / small,
        )


@section
def reading() -> None:
    shallow, deep = run("reading").values()
    row(
        "Reading the computation, GPT-2 with 120 layers",
        duration(deep),
        f"12 layers {duration(shallow)}",
        deep / shallow,
    )


@section
def diagnosis() -> None:
    for model, title in (("gpt2", "GPT-2 124M"), ("resnet50", "ResNet-50")):
        ours, step = (run("diagnosis", model, each) for each in ("diagnose", "step"))
        row(
            f"Cold `diagnose`, {title}",
            duration(ours["seconds"]),
            f"a cold training step {duration(step['seconds'])}",
            ours["seconds"] / step["seconds"],
        )
        allowed = step["memory"] + step["bytes"]
        row(
            f"Peak added memory of `diagnose`, {title}",
            f"{ours['memory'] / 2**20:,.0f} MiB",
            f"that step and a copy of its gradients {allowed / 2**20:,.0f} MiB",
            ours["memory"] / allowed,
        )


@section
def llama() -> None:
    paper = run("llama_on_paper").values()
    worst = max(paper, key=lambda each: each["peak"] / each["share"])
    sizes = [f"{worst[what] / 2**20:,.0f} MiB" for what in ("peak", "share")]
    row(
        "Llama 70B, each of 64 devices, on paper",
        sizes[0],
        f"its share, {sizes[1]}",
        worst["peak"] / worst["share"],
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of: {' '.join(SECTIONS)}")
    chosen = parser.parse_args().sections
    if unknown := [name for name in chosen if name not in SECTIONS]:
        parser.error(f"no section {unknown[0]!r}. There are: {' '.join(SECTIONS)}")
    installed = {
        each.name.lower(): each.version for each in importlib.metadata.distributions()
    }
    versions = [
        f"{name} {installed.get(name, 'not installed')}"
        for name in ("jax", "flax", "torch")
    ]
    info = pathlib.Path("/proc/cpuinfo")
    named = (
        re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    )
    processor = named[1] if named else platform.machine()
    print(f"{os.cpu_count()} cores of {processor}, device {run('device')['kind']}.")
    print(f"Python {platform.python_version()}, {', '.join(versions)}.\n")
    print("| Work | jinit | Against | Ratio |\n|---|---|---|---|")
    for name in chosen or SECTIONS:
        SECTIONS[name]()


if __name__ == "__main__":
    main()
