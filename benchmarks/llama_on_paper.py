"""What each of 64 devices needs to initialize Llama 70B. Compiled, but never run."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType

import jinit
from benchmarks.models import Llama70B
from jinit._apply.init import Initialization, plan_init
from jinit._engine.compiler import start_compiling
from jinit._model.calling import ModelCall
from jinit._model.forward import forward_pass
from jinit._model.tracing import trace

COLLECTIVES = (
    "all-reduce",
    "all-gather",
    "all-to-all",
    "collective-permute",
    "reduce-scatter",
)


def compile_only(
    model: Any, *args: Any, rules: Any = (), shardings: Any = None
) -> dict[str, Any]:
    """Compiles the very programs that `jinit.init` runs, and adds up their memory.

    The peak is a bound: every result, and the scratch of all programs at once.
    """
    key = jax.random.key(0)
    observed = trace(ModelCall(model, key, args, None))
    forward = forward_pass(model, args, None, inputs=None, forward=None, rngs=key)
    plans = plan_init(observed, rules, "keep", forward)
    jobs = Initialization(key, observed, plans, shardings).jobs()
    with ThreadPoolExecutor() as pool, jax.set_mesh(None):
        futures = start_compiling(jobs, pool)
    programs = {job: future.result() for job, future in futures.items()}

    parameters = total_bytes = peak = 0
    for job in jobs:
        size = sum(output.size * output.dtype.itemsize for output in job.outputs)
        parameters += job.size
        total_bytes += size
        if job in programs:
            memory = programs[job].memory_analysis()
            peak += memory.output_size_in_bytes + memory.temp_size_in_bytes
            peak += memory.argument_size_in_bytes
        else:
            peak += size
    distinct = set(programs.values())
    text = "".join(program.as_text() for program in distinct)
    return {
        "parameters": parameters,
        "share": math.ceil(total_bytes / jax.device_count("cpu")),
        "peak": peak,
        "programs": len(distinct),
        "collectives": [name for name in COLLECTIVES if name in text],
    }


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 64)
    recipe = jinit.recipes.llama()
    results = {}
    for scan, axes in (
        (False, AxisType.Auto),
        (True, AxisType.Auto),
        (True, AxisType.Explicit),
    ):
        mesh = jax.make_mesh(
            (8, 8), ("data", "model"), (axes, axes), devices=jax.devices("cpu")
        )
        for label, rules in (("its own init", []), ("recipes.llama", recipe)):
            name = f"{'scanned' if scan else 'looped'}, {axes.name} axes, {label}"
            with jax.set_mesh(mesh):
                results[name] = compile_only(
                    Llama70B(scan), np.zeros((1, 8), "i4"), rules=rules
                )
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
