"""Trains Flax's example models from two starts, and prints a Markdown table.

The first run downloads Flax's source distribution with pip. The exit status is 1 if
`auto` ends at more than 1.1 times the author's loss on any model.
"""

import argparse
import sys
import time

import jinit
from benchmarks.flax_examples.experiments import EXPERIMENTS
from benchmarks.flax_examples.training import Trainer

MAX_RATIO = 1.1


def best_loss(trainer, rules, label):
    """The least final loss over the learning rates. All of them go to stderr."""
    losses = trainer.final_losses(rules)
    listed = ", ".join(f"{loss:.3f} at {rate}" for rate, loss in losses.items())
    print(f"{label}: {listed}", file=sys.stderr)
    return min(losses.values())


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.flax_examples", description=__doc__
    )
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(EXPERIMENTS)}")
    names = parser.parse_args().names or list(EXPERIMENTS)
    for name in names:
        if name not in EXPERIMENTS:
            parser.error(
                f"There is no {name!r}. Choose from: {', '.join(EXPERIMENTS)}."
            )

    print("| Model | Author's loss | `auto()`'s loss | Ratio |\n|---|---|---|---|")
    harmed = []
    for name in names:
        started = time.process_time()
        trainer = Trainer(EXPERIMENTS[name]())
        author = best_loss(trainer, [], f"{name}, author")
        auto = best_loss(trainer, jinit.recipes.auto(), f"{name}, auto")
        print(f"{name}: {time.process_time() - started:.0f} CPU s", file=sys.stderr)
        ratio = auto / author
        print(f"| `{name}` | {author:.3f} | {auto:.3f} | {ratio:.2f} |", flush=True)
        if not ratio <= MAX_RATIO:
            harmed.append(name)
    if harmed:
        sys.exit(f"The ratio is above {MAX_RATIO} for: {', '.join(harmed)}.")


if __name__ == "__main__":
    main()
