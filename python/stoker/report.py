"""What an Accelerator says about itself."""

from typing import Any, NamedTuple


class OpUse(NamedTuple):
    """How often an op that Stoker has a kernel for was called."""

    taken: int
    """Calls that ran Stoker's kernel."""
    declined: int
    """Calls that were left to torch."""
    reason: str
    """Why the latest of those was left."""


class OpTime(NamedTuple):
    """The time of an op that ran torch's kernel, in a mean step."""

    seconds: float
    """The time of all its calls in the step."""
    calls: float
    """Its calls in the step."""
    reason: str
    """Why Stoker left it to torch. Empty if it has no kernel for the op."""


class Report(str):
    """What `report()` returns: text to print, with the same facts as attributes."""

    features: dict[str, str]
    """What each feature, such as `"precision"`, does in this run, or why it is off."""
    ops: dict[str, OpUse]
    """The calls of each op that Stoker has a kernel for."""
    steps: int
    """The backward passes so far."""
    phases: dict[str, float]
    """The seconds in all of each phase, such as `"forward"` and `"wait_for_data"`."""
    step_seconds: float
    """The forward pass, backward pass and update of a mean step, among those that were sampled."""
    kernel_seconds: float
    """The part of `step_seconds` in Stoker's kernels."""
    torch_ops: dict[str, OpTime]
    """The parts of `step_seconds` in torch's ops, the longest first."""
    work: dict[str, float]
    """Multiply-adds that matmuls did or skipped, and bytes that were never stored or touched."""

    def __repr__(self) -> str:
        return str(self)


def report_of(text: str, facts: dict[str, Any]) -> Report:
    report = Report(text)
    vars(report).update(facts)
    report.ops = {op: OpUse(*use) for op, use in facts["ops"].items()}
    report.torch_ops = {op: OpTime(*time) for op, time in facts["torch_ops"].items()}
    return report
