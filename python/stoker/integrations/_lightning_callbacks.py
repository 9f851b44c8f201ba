"""Lightning has two packages, and each takes only callbacks of its own base class."""

from functools import cache
from importlib import import_module
from typing import Any

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


class Hooks:
    """Of a callback for either package. A copy that is pickled for another rank starts afresh."""

    _origin: tuple[type["Hooks"], str]

    @property
    def lightning(self) -> Any:
        return import_module(self._origin[1])

    def __reduce__(self) -> tuple[Any, ...]:
        return _callback, self._origin


def put_first(trainer: Any, hooks: type[Hooks]) -> None:
    modules = [kind.__module__ for kind in type(trainer).__mro__]
    package = next(each for each in _PACKAGES if f"{each}.trainer.trainer" in modules)
    trainer.callbacks.insert(0, _callback(hooks, package))


def _callback(hooks: type, package: str) -> Any:
    return _callback_class(hooks, package)()


@cache
def _callback_class(hooks: type, package: str) -> type:
    bases = (hooks, import_module(package).Callback)
    return type(hooks.__name__, bases, {"_origin": (hooks, package)})
