"""Which findings a model has: the first of each kind, and causes before effects."""

from collections.abc import Iterable

from jinit._diagnostics import likeness, responses, sizes
from jinit._diagnostics.findings import Finding
from jinit._diagnostics.runs import ModelRuns


def _faults(findings: Iterable[Finding]) -> set[str]:
    """The kinds of those findings that are more than notes."""
    return {finding.kind for finding in findings if not finding.is_doubtful}


def _all_findings(runs: ModelRuns) -> list[Finding]:
    """Runs the checks, but not those that an earlier fault would set off too."""
    first = runs.first
    findings = [
        *sizes.broken_units(first),
        *sizes.exploding_signal(first),
        *sizes.vanishing_signal(first),
        *sizes.cut_off_signal(first),
    ]
    findings.sort(key=lambda finding: finding.position)
    if not _faults(findings):
        findings += sizes.nonfinite_loss(first)
    if "turns NaN" in _faults(findings):
        return findings

    findings += likeness.copied_units(first)
    findings += likeness.saturated_attention(first)
    findings += responses.large_loss(first)
    if _faults(findings) & {"vanishes", "explodes", "copies"}:
        return findings

    # Zero weights hide how the gradient will flow, so these checks move them first.
    started = runs.started
    findings += likeness.copied_members(started)
    if "saturates" not in _faults(findings):
        broken = [
            *sizes.nonfinite_gradient(first),
            *sizes.nonfinite_gradient(started),
            *sizes.blocked_gradient(started),
        ]
        findings += broken or [
            *sizes.drifting_gradient(started),
            *sizes.short_memory(started, runs.traced.steps),
        ]
    findings += sizes.faint_features(started, runs.traced.steps)
    findings += responses.ignored_input(runs)
    findings += likeness.collapsed_tokens(started)
    if "ignores input" not in _faults(findings):
        inputs = [runs.traced.arrays[place] for place in runs.traced.input_places]
        findings += likeness.collapsed_features(started, inputs)
    if not _faults(findings) & {"collapses", "attention saturates"}:
        findings += responses.chaos(runs)
    return findings


def findings_of(runs: ModelRuns) -> list[Finding]:
    """The first finding of each kind, with faults before notes."""
    first_of_kind: dict[str, Finding] = {}
    for finding in sorted(_all_findings(runs), key=lambda finding: finding.is_doubtful):
        first_of_kind.setdefault(finding.kind, finding)
    return list(first_of_kind.values())
