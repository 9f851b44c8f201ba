"""How kernels would share their work among many threads. Tasks are counted, never timed."""

import math

import stoker

THREADS = 64


def task_counts(function, threads=THREADS):
    """The number of tasks of each parallel loop that `function` runs, by kernel."""
    function()  # A kernel's first use checks it on a tiny input.
    counts = {}
    for kernel, tasks in stoker._C.rehearse(threads, function):
        counts.setdefault(kernel, []).append(len(tasks))
    return counts


def occupancy(tasks, threads=THREADS):
    """The share of the threads' time that so many equal tasks fill."""
    return tasks / (math.ceil(tasks / threads) * threads)


def assert_fills_the_threads(function, *kernels):
    """Every loop of these kernels keeps at least three quarters of the threads busy."""
    counts = task_counts(function)
    for kernel in kernels:
        assert min(map(occupancy, counts[kernel])) >= 0.75, (kernel, counts[kernel])
