"""Runs every benchmark, each in a process of its own, and prints a Markdown table."""

import importlib.metadata
import json
import os
import pathlib
import platform
import re
import statistics
import subprocess
import sys
from typing import Any

COLD_ROUNDS = 5


def run(module: str, *args: str) -> Any:
    print(f"Running {module} {' '.join(args)}", file=sys.stderr)
    command = [sys.executable, "-m", f"benchmarks.{module}", *args]
    return json.loads(
        subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    )


def row(
    work: str,
    ours: str,
    theirs: str,
    ratio: float,
    target: float,
    at_most: bool = False,
) -> None:
    is_met = ratio <= target if at_most else ratio >= target
    goal = f"{'≤ ' * at_most}{target:g}×{'' if is_met else ', **missed**'}"
    cells = (work, ours, theirs, f"{ratio:.2f}×", goal if target else "none")
    print(f"| {' | '.join(cells)} |", flush=True)


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.5 else f"{1000 * seconds:.3g} ms"


def cold(model: str, title: str, target: float, on_cpu: bool) -> None:
    methods = ("flax", "flax_jit", "jinit", "jinit_rules")
    rounds = [
        {method: run("cold", model, method) for method in methods}
        for _ in range(COLD_ROUNDS)
    ]
    seconds, memory = (
        {
            method: statistics.median(each[method][what] for each in rounds)
            for method in methods
        }
        for what in ("seconds", "memory")
    )
    flax = (
        f"`init` {duration(seconds['flax'])}, "
        f"`jit(init)` {duration(seconds['flax_jit'])}"
    )
    for method, label in (("jinit", "no rules"), ("jinit_rules", "its recipe")):
        ratio = min(seconds["flax"], seconds["flax_jit"]) / seconds[method]
        row(
            f"Cold init, {title}, {label}",
            duration(seconds[method]),
            flax,
            ratio,
            target,
        )
    if model == "gpt2" and on_cpu:
        ours = f"{memory['jinit']:.2f}×, with its recipe {memory['jinit_rules']:.2f}×"
        theirs = f"`init` {memory['flax']:.2f}×, `jit(init)` {memory['flax_jit']:.2f}×"
        worst = max(memory["jinit"], memory["jinit_rules"])
        row(
            f"Peak added memory over the parameters' bytes, {title}",
            ours,
            theirs,
            worst,
            1.15,
            True,
        )


def warm(results: Any, on_cpu: bool) -> None:
    for name, times in results["samplers"].items():
        ours, is_orthogonal = times["jinit"], name.startswith("orthogonal")
        target = (1.7 if on_cpu else 3.5) if is_orthogonal else (3.5 if on_cpu else 1)
        shown = duration(ours) + (
            "" if is_orthogonal else f", {times['scratch']} B scratch"
        )
        theirs = f"JAX {duration(times['jax'])}" + (
            "" if is_orthogonal else f"; a plain fill {duration(times['fill'])}"
        )
        row(f"Warm {name}", shown, theirs, times["jax"] / ours, target)
        if "torch" in times and not is_orthogonal:
            row(
                f"Warm {name}",
                duration(ours),
                f"PyTorch {duration(times['torch'])}",
                times["torch"] / ours,
                1.3 if on_cpu else 0,
            )
    for call in ("plan", "reinit"):
        small, large = (
            results["trees"][f"{call} {leaves}"] for leaves in (1000, 10000)
        )
        row(
            f"`{call}`, 10,000 leaves",
            duration(large),
            f"1,000 leaves {duration(small)}",
            large / small,
            12,
            True,
        )


def main() -> None:
    results = run("warm")
    on_cpu = results["backend"] == "cpu"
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
    print(f"{os.cpu_count()} cores of {processor}, device {results['device']}.")
    print(f"Python {platform.python_version()}, {', '.join(versions)}.\n")
    print("| Work | jinit | Against | Ratio | Target |\n|---|---|---|---|---|")
    cold("gpt2", "GPT-2 124M", 3 if on_cpu else 8, on_cpu)
    cold("resnet50", "ResNet-50", 4 if on_cpu else 10, on_cpu)
    warm(results, on_cpu)
    paper = run("llama_on_paper").values()
    worst = max(paper, key=lambda each: each["peak"] / each["share"])
    sizes = [f"{worst[what] / 2**20:,.0f} MiB" for what in ("peak", "share")]
    row(
        "Llama 70B, each of 64 devices, on paper",
        sizes[0],
        f"its share, {sizes[1]}",
        worst["peak"] / worst["share"],
        1.1,
        True,
    )


if __name__ == "__main__":
    main()
