"""What an Accelerator says about itself."""

from typing import NamedTuple


class OpUse(NamedTuple):
    """The calls of one of torch's ops inside Stoker's scope."""

    taken: int
    """Calls that ran Stoker's kernel."""
    declined: int
    """Calls that were left to torch."""
    reason: str
    """Why the latest of those was."""


class Report(str):
    """Text to print, with the same facts as attributes."""

    features: dict[str, str]
    ops: dict[str, OpUse]

    def __repr__(self) -> str:
        return str(self)
