"""What an exact resume needs in any host: each rank's state as plain data, and its warnings."""

import io
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from stoker import _random, _state

_FORMAT = 1
_ABSENT = object()
_SECONDS_TO_MEET = 5  # Well within what a scheduler leaves between SIGTERM and SIGKILL.


@contextmanager
def overridden(owner: object, **attributes: Any) -> Iterator[None]:
    """On this one instance."""
    before = {name: vars(owner).get(name, _ABSENT) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                del vars(owner)[name]
            else:
                vars(owner)[name] = value


def require(owner: object, host: str, *names: str) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise RuntimeError(
            f"stoker.attach needs {host}, since this {type(owner).__name__} has no {missing[0]}"
        )


def random_state(device: torch.device) -> dict[str, Any]:
    states = _random.packed_states_of(_random.global_generators())
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def set_random_state(device: torch.device, states: dict[str, Any]) -> None:
    _random.set_states(_random.global_generators(), states)
    if device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


def warn_unless_runs_repeat(device: torch.device, remedy: str) -> None:
    if device.type != "cpu" and not torch.are_deterministic_algorithms_enabled():
        warnings.warn(
            "Stoker restores all of the run's state, but on a GPU, some of torch's kernels sum in "
            f"another order in each run. To resume bit for bit, train with {remedy}.",
            stacklevel=2,
        )


def inexact(cause: str) -> dict[str, Any]:
    """In place of a state."""
    return {"inexact": cause}


def gathered(state: dict[str, Any], ranks: int) -> dict[str, Any]:
    """Of all ranks, in a form that `torch.load` reads under `weights_only`."""
    try:
        states = [_state.encode(state, "the run's state")] * ranks
    except TypeError as error:  # The host's own checkpoint is still worth having.
        warnings.warn(f"This checkpoint will not resume exactly: {error}.", stacklevel=2)
        states = [inexact("a loader's or a callback's state could not be saved")] * ranks
    if ranks > 1:
        torch.save(states[0], file := io.BytesIO())  # A tensor of uint32 does not unpickle.
        dist.all_gather_object(states, file.getvalue())
        states = [torch.load(io.BytesIO(each), "cpu", weights_only=True) for each in states]
    return {"format": _FORMAT, "ranks": states}


def all_ranks_reach(place: str) -> bool:
    """Whether they soon do. It takes no collective, and those that ask all get one answer."""
    store = PrefixStore(f"stoker/{place}", dist.distributed_c10d._get_default_store())
    deadline = time.monotonic() + _SECONDS_TO_MEET
    try:
        is_last = store.add("arrivals", 1) == dist.get_world_size()
        while not is_last and not store.check(["answer"]) and time.monotonic() < deadline:
            time.sleep(0.01)
        return store.compare_set("answer", "", "yes" if is_last else "no") == b"yes"
    except dist.DistError:  # The rank that kept the store has gone.
        return False


def alike(state: dict[str, Any], ranks: int) -> dict[str, Any]:
    """As `gathered`, of plain data that is the same on all ranks. No other rank takes part."""
    return {"format": _FORMAT, "ranks": [state] * ranks}


def own_share(saved: dict[str, Any] | None, rank: int, ranks: int) -> dict[str, Any] | None:
    """This rank's part of what was `gathered`. If there is none to use, it says why."""
    if saved is None:
        warn_of_hosts_resume("the checkpoint was written without stoker.attach")
    elif saved["format"] > _FORMAT:
        warn_of_hosts_resume("the checkpoint was written by a newer Stoker")
    elif len(saved["ranks"]) != ranks:
        warn_of_hosts_resume(f"the run had {len(saved['ranks'])} ranks, and now has {ranks}")
    elif causes := [state["inexact"] for state in saved["ranks"] if "inexact" in state]:
        warn_of_hosts_resume(causes[0])
    else:
        state: dict[str, Any] = _state.decode(saved["ranks"][rank])
        return state
    return None


def warn_of_hosts_resume(cause: str) -> None:
    warnings.warn(
        f"The run resumes as it would without Stoker, since {cause}. So its batches and random "
        "numbers may not be the unbroken run's.",
        stacklevel=2,
    )
