"""The random generators of torch, Python and numpy, behind one interface."""

import ctypes
import random
import struct
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from stoker import _C

Generators = Mapping[str, Any]
"""By name. The modules `random` and `numpy.random` stand for their global generators."""

_PYTHONS_WORDS = struct.Struct("<625I")


def _host_generators() -> dict[str, Any]:
    numpy = sys.modules.get("numpy")
    return {"python": random, "numpy": numpy.random} if numpy else {"python": random}


def global_generators() -> dict[str, Any]:
    return {"torch": torch.default_generator, **_host_generators()}


def is_own_generator(value: object) -> bool:
    """Whether it is a generator with a state, and not one of the global ones."""
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random and isinstance(value, (numpy_random.Generator, numpy_random.RandomState)):
        return value is not numpy_random.mtrand._rand
    if isinstance(value, random.Random):
        return not isinstance(value, random.SystemRandom) and value is not vars(random)["_inst"]
    return isinstance(value, torch.Generator) and value is not torch.default_generator


def states_of(generators: Generators) -> dict[str, Any]:
    states = {}
    for name, generator in generators.items():
        if isinstance(generator, torch.Generator):
            states[name] = generator.get_state()
        elif hasattr(generator, "getstate"):
            states[name] = generator.getstate()
        elif hasattr(generator, "get_state"):
            states[name] = generator.get_state(legacy=False)
        else:
            states[name] = generator.bit_generator.state
    return states


def packed_states_of(generators: Generators) -> dict[str, Any]:
    """With their many numbers as bytes, which are quick to store and to send to another process."""
    return {name: _packed(state) for name, state in states_of(generators).items()}


def _packed(state: Any) -> Any:
    match state:
        case torch.Tensor():
            return ctypes.string_at(state.data_ptr(), state.nbytes)
        case (random.Random.VERSION, tuple() as words, normal):
            return random.Random.VERSION, _PYTHONS_WORDS.pack(*words), normal
    return state


def _unpacked(state: Any) -> Any:
    match state:
        case bytes():
            return torch.frombuffer(bytearray(state), dtype=torch.uint8)
        case (random.Random.VERSION, bytes() as words, normal) if len(words) == _PYTHONS_WORDS.size:
            return random.Random.VERSION, _PYTHONS_WORDS.unpack(words), normal
    return state


def set_states(generators: Generators, states: Mapping[str, Any]) -> None:
    """Packed or not. Generators that have no state there are left as they are."""
    for name in generators.keys() & states.keys():
        generator, state = generators[name], _unpacked(states[name])
        if hasattr(generator, "setstate"):
            generator.setstate(state)
        elif hasattr(generator, "set_state"):
            generator.set_state(state)
        else:
            generator.bit_generator.state = state


def reseed(generators: Generators, seed: int) -> None:
    """Give each a different seed, derived from this one."""
    for index, generator in enumerate(generators.values()):
        own = _C.derive_seed(seed, index)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        elif hasattr(generator, "seed"):
            generator.seed(own % 2**32)
        else:
            generator.bit_generator.state = type(generator.bit_generator)(own).state


@contextmanager
def borrowed(generators: Generators) -> Iterator[None]:
    """Restores their states on exit, as `torch.random.fork_rng` does."""
    states = states_of(generators)
    try:
        yield
    finally:
        set_states(generators, states)


def host_state() -> dict[str, Any]:
    return packed_states_of(_host_generators())


def set_host_state(states: Mapping[str, Any] | None) -> None:
    if not isinstance(states, dict | None):
        raise ValueError(f"the random state must be a dict, but is a {type(states).__name__}")
    set_states(_host_generators(), states or {})


def keep_host_state() -> Callable[[], None]:
    generators = _host_generators()
    states = states_of(generators)
    return lambda: set_states(generators, states)


def reseed_host(seed: int) -> None:
    reseed(_host_generators(), seed)


def host_replay(own: Generators) -> Callable[[], AbstractContextManager[None]]:
    """Within each context that this gives, Python, numpy and `own` draw as they would now."""
    generators = {**_host_generators(), **own}
    states = states_of(generators)

    @contextmanager
    def replay() -> Iterator[None]:
        with borrowed(generators):
            set_states(generators, states)
            yield

    return replay
