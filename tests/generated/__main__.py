"""Checks many generated models, and prints each failure with its seed."""

import argparse
import collections
import os
import sys
import traceback

import jax

from tests.generated import properties

CHECKS = [
    properties.spellings_compute_the_same,
    properties.spellings_are_read_alike,
    properties.sizes_are_as_planned,
]
# JAX keeps what it has traced, which would fill the memory over thousands of models.
MODELS_BETWEEN_CLEARINGS = 250


def check_case(case):
    """The failures of a case, and whether its plan has unknowns."""
    failures = []
    try:
        for check in CHECKS:
            failures += check(case)
        return failures, case.usual_reading.has_unknowns
    except Exception as error:
        # A crash is one more failure, and must not end a long run.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        failures.append(f"crash in {frame.name}: {error!r:.200}")
        return failures, False


def main():
    parser = argparse.ArgumentParser("python -m tests.generated", description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    args = parser.parse_args()
    # The arrays are tiny, so compiling takes longer than running.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

    causes = collections.Counter()
    failed_seeds = []
    unknown_seeds = []
    for number in range(1, args.count + 1):
        case = properties.Case(args.first_seed + number - 1)
        failures, has_unknowns = check_case(case)
        if has_unknowns:
            unknown_seeds.append(case.seed)
        if failures:
            failed_seeds.append(case.seed)
            causes.update(failure.partition(":")[0] for failure in failures)
            print(case.report(failures), flush=True)
        if number % MODELS_BETWEEN_CLEARINGS == 0:
            jax.clear_caches()

    print(f"\n{len(failed_seeds)} of {args.count} models failed.")
    for cause, count in causes.most_common():
        print(f"{count:5}  {cause}")
    print(f"{len(unknown_seeds)} plans have unknowns. The first: {unknown_seeds[:20]}")
    if failed_seeds or len(unknown_seeds) > properties.MAX_UNKNOWN_SHARE * args.count:
        sys.exit(1)


if __name__ == "__main__":
    main()
