"""How well `jinit.diagnose` predicts, from one batch, which cases train.

`python -m benchmarks.study.score [architecture ...]` reads the labels, and trains
nothing.
"""

import json
import sys
from collections import Counter

import jinit
from benchmarks.study import cases, held_out, second_set
from benchmarks.study.protocol import batch


def score(study, only=()):
    """Prints the wrong cases, and returns the counts by label and by `report.ok`."""
    labels = json.loads(study.LABELS.read_text())
    x, _ = batch()
    counts = Counter()
    for name, init, net, variables in study.cases():
        result = labels[name][init]
        if result["label"] == "unclear" or (only and name not in only):
            continue
        report = jinit.diagnose(net, variables, x)
        counts[result["label"], report.ok] += 1
        if report.ok != (result["label"] == "trains"):
            kind = "miss" if report.ok else "false alarm"
            finding = "" if report.ok else report.verdict.split(". ")[0]
            case = f"{name}/{init}"
            print(f"{kind:12}{case:42}{result['accuracy']:.2f}  {finding}", flush=True)
    return counts


def main(only):
    sets = {"Developed on": [cases, second_set], "Held out": [held_out]}
    for title, studies in sets.items():
        counts = sum((score(study, only) for study in studies), Counter())
        if counts:
            right = counts["trains", True] + counts["fails", False]
            print(
                f"{title}: {right} of {counts.total()} right, "
                f"{right / counts.total():.1%}. Misses: {counts['fails', True]}. "
                f"False alarms: {counts['trains', False]}.\n"
            )


if __name__ == "__main__":
    main(sys.argv[1:])
