"""Prints a Markdown table of every section, or of those named: `make bench ARGS=warm`.

Each measurement runs in a process of its own, one at a time. This one never imports
JAX, so it holds none of an accelerator's memory. To add rows, write a `@section`.

A ratio is always the other figure over jinit's, so above 1 jinit does better.
"""

import argparse
import importlib.metadata
import importlib.util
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
from collections.abc import Callable, Mapping
from typing import Any

ROUNDS = int(os.environ.get("ROUNDS", 3))  # of each cold init and load
SECTIONS: dict[str, Callable[[], None]] = {}
# JAX would take three quarters of a GPU at once, and leave too little for PyTorch.
ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}


def section(function: Callable[[], None]) -> Callable[[], None]:
    SECTIONS[function.__name__] = function
    return function


def run(module: str, *args: str) -> Any:
    """Runs one of the benchmarks in a fresh process, and returns what it prints."""
    print(f"Running {module} {' '.join(args)}", file=sys.stderr)
    command = [sys.executable, "-m", f"benchmarks.{module}", *args]
    return json.loads(subprocess.check_output(command, env=ENVIRONMENT))


def median(rounds: list[dict[str, float]], figure: str = "seconds") -> float:
    return statistics.median(figures[figure] for figures in rounds)


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.5 else f"{1000 * seconds:.3g} ms"


def mebibytes(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB"


def of_parameters(share: float) -> str:
    return f"{share:.0%}"


def row(
    work: str,
    ours: float,
    others: Mapping[str, float],
    show: Callable[[float], str] = duration,
) -> None:
    """Prints jinit's figure, the others, and the best of those over jinit's."""
    against = ", ".join(f"{name} {show(figure)}" for name, figure in others.items())
    ratio = min(others.values()) / ours
    print(f"| {work} | {show(ours)} | {against} | {ratio:.2f}× |", flush=True)


def cold(model: str, title: str) -> None:
    """The rows for one model's first init in a process."""
    flax_ways = {"flax": "`init`", "flax_jit": "`jit(init)`"}
    rounds = {way: [run("cold", model, way)] for way in flax_ways}
    faster_flax = min(flax_ways, key=lambda way: median(rounds[way]))
    for turn in range(ROUNDS):
        ways = ["jinit", "jinit_rules", "floor"]
        # Flax takes most of the time, so only its faster way runs again.
        if turn > 0 and turn % 2 == 0:
            ways.insert(0, faster_flax)
        for way in ways:
            rounds.setdefault(way, []).append(run("cold", model, way))

    flax = {name: median(rounds[way]) for way, name in flax_ways.items()}
    ours = median(rounds["jinit"])
    row(f"{title}, no rules", ours, flax)
    row(f"{title}, its recipe", median(rounds["jinit_rules"]), flax)
    row(f"{title}, against the floor", ours, {"the floor": median(rounds["floor"])})
    row(
        f"{title}, a second init", median(rounds["jinit"], "again"), {"the first": ours}
    )
    if model == "gpt2":
        size = median(rounds["jinit"], "bytes")
        memory = {way: median(rounds[way], "memory") / size for way in rounds}
        flax = {name: memory[way] for way, name in flax_ways.items()}
        ours = max(memory["jinit"], memory["jinit_rules"])
        row(f"{title}, memory", ours, flax, of_parameters)


@section
def gpt2() -> None:
    cold("gpt2", "GPT-2 124M")


@section
def resnet50() -> None:
    cold("resnet50", "ResNet-50")


@section
def seeds() -> None:
    """`jit(vmap(init))` over eight seeds, against the same with Flax's init."""
    for model, title in {"gpt": "A GPT of 4 layers", "impala": "IMPALA"}.items():
        ours = [run("seeds", model, "jinit") for _ in range(ROUNDS)]
        flax = run("seeds", model, "flax")
        row(f"{title}, 8 seeds", median(ours), {"`init`": flax["seconds"]})


def faster_own_way(name: str) -> Any:
    """The figures of an init's faster way, eager or under `jit`."""
    # The likelier one goes first, and the other is stopped once it has taken as long.
    first, second = ("jit", "eager") if name.startswith("Haiku") else ("eager", "jit")
    results = [run("against_own", name, first)]
    try:
        results.append(run("against_own", name, second, f"{results[0]['seconds']:.3f}"))
    except subprocess.CalledProcessError as error:
        if error.returncode != -signal.SIGALRM:
            raise
    return min(results, key=lambda figures: figures["seconds"])


@section
def odd() -> None:
    """Against the faster of eager and `jit`, over inits that are awkward to cut up."""
    ours, theirs = {}, {}
    for name in run("against_own"):
        ours[name] = run("against_own", name, "jinit")
        theirs[name] = faster_own_way(name)
        print(f"  jinit {ours[name]}\n  its own {theirs[name]}", file=sys.stderr)

    def worst(figure: str) -> str:
        return min(ours, key=lambda name: theirs[name][figure] / ours[name][figure])

    def compare(work: str, name: str, figure: str, show: Any) -> None:
        row(work, ours[name][figure], {"its own init": theirs[name][figure]}, show)

    compare("Haiku's MobileNetV1 in training", "Haiku MobileNetV1", "seconds", duration)
    slowest, largest = worst("seconds"), worst("memory")
    compare(f"The worst time of {len(ours)}: {slowest}", slowest, "seconds", duration)
    compare(f"The worst memory of {len(ours)}: {largest}", largest, "memory", mebibytes)


@section
def loading() -> None:
    rounds: dict[str, list[Any]] = {
        "read": [],
        "trace": [],
        "looped": [],
        "scanned": [],
    }
    with tempfile.TemporaryDirectory() as folder:
        run("loading", "write", folder)
        for _ in range(ROUNDS):
            for way, results in rounds.items():
                results.append(run("loading", way, folder))
    plain = {
        "a plain read and a trace": median(rounds["read"]) + median(rounds["trace"])
    }
    for way in ("looped", "scanned"):
        row(f"Loading GPT-2 124M, {way}", median(rounds[way]), plain)
    ours = max(median(rounds[way], "memory") for way in ("looped", "scanned"))
    plain = {"a plain read": median(rounds["read"], "memory")}
    row("Loading GPT-2 124M, memory", ours, plain, of_parameters)


@section
def porting() -> None:
    if importlib.util.find_spec("torch") is None:
        print("| `port` | needs PyTorch: `make torch` | | |")
        return
    shallow, deep = run("porting", "12"), run("porting", "24")
    row("`port`, GPT-2 124M", shallow["seconds"], {"the limit": 30})
    allowed = {"3 times the parameters": 3 * shallow["bytes"]}
    row("`port`, GPT-2 124M, memory", shallow["memory"], allowed, mebibytes)
    row("`port`, 24 layers", deep["seconds"], {"twice 12": 2 * shallow["seconds"]})


@section
def warm() -> None:
    for name, figures in run("warm", "samplers").items():
        print(f"  {name} {figures}", file=sys.stderr)  # with the fill and the scratch
        others = {"JAX": figures["jax"]}
        if "torch" in figures and not name.startswith("orthogonal"):
            others["PyTorch"] = figures["torch"]
        row(name, figures["jinit"], others)


@section
def trees() -> None:
    seconds = run("warm", "trees")
    for call in ("plan", "reinit"):
        linear = {"ten times 1,000 leaves": 10 * seconds[f"{call} 1000"]}
        row(f"`{call}`, 10,000 leaves", seconds[f"{call} 10000"], linear)


@section
def reading() -> None:
    times = run("reading")
    shallow, deep = times["gpt2"].values()
    row("Reading GPT-2 with 120 layers", deep, {"ten times 12 layers": 10 * shallow})
    shallow, deep = times["unet"].values()
    row("Reading a U-Net with 500 levels", deep, {"ten times 50 levels": 10 * shallow})


@section
def diagnosis() -> None:
    titles = {"gpt2": "GPT-2 124M", "resnet50": "ResNet-50", "deep": "500 blocks"}
    for model, title in titles.items():
        ours, step = (
            run("diagnosis", model, "diagnose"),
            run("diagnosis", model, "step"),
        )
        work = f"`diagnose`, {title}"
        row(work, ours["seconds"], {"a training step": step["seconds"]})
        allowed = {
            "that step and a copy of its gradients": step["memory"] + step["bytes"]
        }
        row(f"{work}, memory", ours["memory"], allowed, mebibytes)


@section
def recycling() -> None:
    seconds = run("recycling")
    work = "A training step that recycles every 1,000 steps"
    row(work, seconds["recycling"], {"one that doesn't": seconds["plain"]})
    period = {"1,000 steps": 1000 * seconds["plain"]}
    row("One recycling", seconds["one recycling"], period)


@section
def llama() -> None:
    cases = run("llama_on_paper").values()
    worst = min(cases, key=lambda case: case["share"] / case["peak"])
    work = "Llama 70B, memory of each of 64 devices"
    row(work, worst["peak"], {"its share": worst["share"]}, mebibytes)


def processor_name() -> str:
    info = pathlib.Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    match = re.search(r"model name\s*: (.*)", text)
    return match[1] if match else platform.machine()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of: {' '.join(SECTIONS)}")
    chosen = parser.parse_args().sections
    for name in chosen:
        if name not in SECTIONS:
            parser.error(f"no section {name!r}. There are: {' '.join(SECTIONS)}")
    installed = {
        package.name.lower(): package.version
        for package in importlib.metadata.distributions()
    }
    versions = [
        f"{name} {installed.get(name, 'not installed')}"
        for name in ("jax", "flax", "torch")
    ]
    device = run("device")["kind"]
    print(f"{os.cpu_count()} cores of {processor_name()}, device {device}.")
    print(f"Python {platform.python_version()}, {', '.join(versions)}.\n")
    print("| Work | jinit | Against | Ratio |\n|---|---|---|---|")
    for name in chosen or SECTIONS:
        SECTIONS[name]()


if __name__ == "__main__":
    main()
