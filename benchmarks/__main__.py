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


def row(work: str, ours: str, theirs: str, ratio: float) -> None:
    print(f"| {work} | {ours} | {theirs} | {ratio:.2f}× |", flush=True)


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.5 else f"{1000 * seconds:.3g} ms"


def cold(model: str, title: str, on_cpu: bool) -> None:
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
        row(f"Cold init, {title}, {label}", duration(seconds[method]), flax, ratio)
    if model == "gpt2" and on_cpu:
        ours = f"{memory['jinit']:.2f}×, with its recipe {memory['jinit_rules']:.2f}×"
        theirs = f"`init` {memory['flax']:.2f}×, `jit(init)` {memory['flax_jit']:.2f}×"
        worst = max(memory["jinit"], memory["jinit_rules"])
        row(
            f"Peak added memory over the parameters' bytes, {title}",
            ours,
            theirs,
            worst,
        )


def warm(results: Any) -> None:
    for name, times in results["samplers"].items():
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
    for call in ("plan", "reinit"):
        small, large = (
            results["trees"][f"{call} {leaves}"] for leaves in (1000, 10000)
        )
        row(
            f"`{call}`, 10,000 leaves",
            duration(large),
            f"1,000 leaves {duration(small)}",
            large / small,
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
    print("| Work | jinit | Against | Ratio |\n|---|---|---|---|")
    cold("gpt2", "GPT-2 124M", on_cpu)
    cold("resnet50", "ResNet-50", on_cpu)
    shallow, deep = run("reading").values()
    row(
        "Reading the computation, GPT-2 with 120 layers",
        duration(deep),
        f"12 layers {duration(shallow)}",
        deep / shallow,
    )
    warm(results)
    paper = run("llama_on_paper").values()
    worst = max(paper, key=lambda each: each["peak"] / each["share"])
    sizes = [f"{worst[what] / 2**20:,.0f} MiB" for what in ("peak", "share")]
    row(
        "Llama 70B, each of 64 devices, on paper",
        sizes[0],
        f"its share, {sizes[1]}",
        worst["peak"] / worst["share"],
    )


if __name__ == "__main__":
    main()
