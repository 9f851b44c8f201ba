"""Times contenders in turns, so that drift of the machine cancels in their ratios."""

import statistics
import time
from collections.abc import Callable, Sequence

Timed = Callable[[], float]

# GLIBC_TUNABLES for a peer that an expert has set up.
PAGE_KEEPING_MALLOC = (
    f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**34}"
)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def take_turns(contenders: Sequence[Timed], duration: float) -> list[list[float]]:
    """Each contender's times, of at least five turns. One more before those warms up."""
    for contender in contenders:
        contender()
    turns: list[list[float]] = []
    end = time.perf_counter() + duration
    while len(turns) < 5 or time.perf_counter() < end:
        turns.append([contender() for contender in contenders])
    return [list(times) for times in zip(*turns, strict=True)]


def ratio(above: list[float], below: list[float]) -> float:
    """The median ratio of neighbouring turns."""
    return statistics.median(a / b for a, b in zip(above, below, strict=True))
