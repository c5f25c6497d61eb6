"""Which findings a model has: the first of each kind, and causes before effects."""

from collections.abc import Iterable

from jinit._diagnostics import likeness, responses, sizes
from jinit._diagnostics.findings import Finding
from jinit._diagnostics.passes import Passes


def _certain(findings: Iterable[Finding]) -> set[str]:
    return {each.kind for each in findings if not each.is_doubtful}


def _found(passes: Passes) -> list[Finding]:
    first = passes.first
    found = sizes.of_the_signal(first)
    if "turns NaN" in _certain(found):
        return found
    is_broken = bool(_certain(found) - {"saturates"})
    found += likeness.copies(first.rows)
    found += likeness.saturated_attention(first.rows)
    found += responses.large_loss(first)
    if is_broken or "copies" in _certain(found):
        return found
    started = passes.started
    if "saturates" not in _certain(found):
        found += sizes.of_the_gradient(first, started)
    found += responses.ignored_input(passes)
    found += likeness.collapsed_tokens(started.rows)
    if "ignores input" not in _certain(found):
        found += likeness.collapsed_features(started, passes.inputs)
    if not _certain(found) & {"collapses", "attention saturates"}:
        found += responses.chaos(passes)
    return found


def findings_of(passes: Passes) -> list[Finding]:
    first_of_kind: dict[str, Finding] = {}
    for finding in sorted(_found(passes), key=lambda each: each.is_doubtful):
        first_of_kind.setdefault(finding.kind, finding)
    return list(first_of_kind.values())
