"""What an Accelerator says about itself."""

from typing import Any, NamedTuple


class OpUse(NamedTuple):
    """The calls of one of torch's ops inside Stoker's scope."""

    taken: int
    """Calls that ran Stoker's kernel."""
    declined: int
    """Calls that were left to torch."""
    reason: str
    """Why the latest of those was."""


class OpTime(NamedTuple):
    """One of torch's ops whose arithmetic torch did, in a mean step."""

    seconds: float
    calls: float
    reason: str
    """Why Stoker left it to torch. Empty if it has no kernel for the op."""


class Report(str):
    """Text to print, with the same facts as attributes."""

    features: dict[str, str]
    ops: dict[str, OpUse]
    steps: int
    phases: dict[str, float]
    """Seconds in all."""
    step_seconds: float
    """Of forward, backward and update in a mean step, among those whose ops were timed."""
    kernel_seconds: float
    """The part of that in Stoker's kernels."""
    torch_ops: dict[str, OpTime]
    """The parts in torch's ops, the longest first."""
    work: dict[str, float]
    """Multiply-adds that were done or skipped, and bytes that were spared."""

    def __repr__(self) -> str:
        return str(self)


def report_of(text: str, facts: dict[str, Any]) -> Report:
    report = Report(text)
    vars(report).update(facts)
    report.ops = {op: OpUse(*use) for op, use in facts["ops"].items()}
    report.torch_ops = {op: OpTime(*time) for op, time in facts["torch_ops"].items()}
    return report
