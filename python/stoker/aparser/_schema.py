"""The options of dataclasses and of Stoker's configs, as one tree."""

import copy
import dataclasses
import functools
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import MISSING, dataclass
from typing import Any

from stoker import _C
from stoker.aparser._values import (
    ConfigError,
    Custom,
    NoneType,
    Text,
    Words,
    as_config_error,
    is_config,
    is_native_config,
    members_of,
    plain,
    switch_of,
    takes_several,
    untyped,
)
from stoker.factory import OptimizerConfig
from stoker.optimizers import OPTIMIZERS


def Argu(
    aliases: str | Sequence[str] | None = None,
    help: str | None = None,
    default: Any = MISSING,
    **options: Any,
) -> Any:
    """A dataclass field with help, and with `aliases` such as `"--lr"` and `"-l"` as more flags.

    The default may be a list or a dict. Other `options` are those of `dataclasses.field`.
    """
    names = [aliases] if isinstance(aliases, str) else list(aliases or ())
    metadata = {**(options.pop("metadata", None) or {}), "aliases": names}
    if help is not None:
        metadata["help"] = help
    if type(default).__hash__ is None:
        options["default_factory"], default = functools.partial(copy.deepcopy, default), MISSING
    return dataclasses.field(default=default, metadata=metadata, **options)


@dataclass(frozen=True, eq=False)
class Option:
    name: str
    path: str
    """The names from the top down, in lower case and joined by dots."""
    hint: Any
    default: Any = MISSING
    help: str = ""
    aliases: tuple[str, ...] = ()
    section: "Section | None" = None
    """The options of a config that is nested here."""
    choices: tuple[Any, ...] = ()
    is_required: bool = False
    """Whether it must be given even though the config around it has a default."""


@dataclass(frozen=True)
class Section:
    kind: type
    options: list[Option]
    build: Callable[[dict[str, Any]], Any]
    """Makes the config from the values that were given, by name."""

    def walk(self) -> Iterator[Option]:
        for option in self.options:
            yield option
            if option.section:
                yield from option.section.walk()


def section_of(kind: type, prefix: str = "", base: Any = None) -> Section:
    """The values of `base`, if there is one, take the place of the class's defaults."""
    if prefix.count(".") > 16:
        raise TypeError(f"{kind.__name__} is nested in itself at '{prefix}', so has no flags")
    if kind is OptimizerConfig:
        return _optimizer_section(prefix, base or OptimizerConfig())
    if is_native_config(kind):
        return _native_section(prefix, base or kind())
    hints = _hints_of(kind)
    options = [
        _option_of(field, hints[field.name], prefix, base)
        for field in dataclasses.fields(kind)
        if field.init
    ]
    return Section(
        kind,
        options,
        lambda given: dataclasses.replace(copy.deepcopy(base), **given) if base else kind(**given),
    )


def _hints_of(kind: type) -> dict[str, Any]:
    try:
        return typing.get_type_hints(kind)
    except NameError as error:
        raise TypeError(
            f"cannot read the annotations of {kind.__name__}: {error}; define that at the top of "
            "its module, or do without `from __future__ import annotations`"
        ) from None


def _option_of(field: "dataclasses.Field[Any]", hint: Any, prefix: str, base: Any) -> Option:
    _check_metadata(field, hint)
    kinds = [member for member in members_of(hint) if member is not NoneType]
    if field.default is None and hint not in (Any, object):  # As in `x: int = None`.
        hint = typing.Union[(*kinds, None)]
    factory: Any = field.default_factory
    default = field.default if factory is MISSING else factory()
    default = getattr(base, field.name) if base else default
    path, section = prefix + _C.option_name(field.name), None
    if len(kinds) == 1 and is_config(kinds[0]):
        # A config with its class's defaults is made afresh, so that it derives its fields again.
        has_own_defaults = isinstance(default, kinds[0]) and (base or factory is not kinds[0])
        section = section_of(kinds[0], f"{path}.", default if has_own_defaults else None)
    aliases = field.metadata.get("aliases") or ()
    aliases = (aliases,) if isinstance(aliases, str) else tuple(aliases)
    help, choices = field.metadata.get("help", ""), tuple(field.metadata.get("choices") or ())
    if is_required := bool(field.metadata.get("required")):
        default = MISSING
    return Option(field.name, path, hint, default, help, aliases, section, choices, is_required)


def _check_metadata(field: "dataclasses.Field[Any]", hint: Any) -> None:
    """Keys of argparse's that would change the value are refused. Others may be another tool's."""
    for key in ("type", "action", "const", "default", "dest", "nargs"):
        if key not in field.metadata:
            continue
        if key != "nargs" or field.metadata[key] not in ("*", "+") or not takes_several(hint):
            raise TypeError(
                f"'{field.name}' has {key}={field.metadata[key]!r} in its metadata, which is not "
                "read; say it with the field's type and default"
            )


def _native_section(prefix: str, base: Any) -> Section:
    def option(name: str, default: Any) -> Option:
        hint = _native_hint(default, lambda value: base.replace(**{name: value}))
        return Option(name, prefix + name, hint, default)

    options = [option(*entry) for entry in base.to_dict().items()]
    return Section(type(base), options, as_config_error()(lambda given: base.replace(**given)))


def _optimizer_section(prefix: str, base: OptimizerConfig) -> Section:
    """As in its JSON, the optimizer's options stand beside its name."""
    defaults = {each._stoker_rule: _C.rule_options(each._stoker_rule, {}) for each in OPTIMIZERS}

    def option(name: str) -> Option:
        rule = next(rule for rule in defaults if name in defaults[rule])
        hint = _native_hint(defaults[rule][name], lambda v: _C.rule_options(rule, {name: v}))
        return Option(name, prefix + name, hint, base.options.get(name, "the optimizer's"))

    @as_config_error()
    def build(given: dict[str, Any]) -> OptimizerConfig:
        config = OptimizerConfig.from_dict(base.to_dict() | given)
        native = _C.OptimizerConfig(config.name, config.options, config.scheduler)
        _C.check_optimizer_options(native)
        return config

    path, hint = prefix + "scheduler", typing.Optional[_C.SchedulerConfig]  # noqa: UP045
    scheduler = section_of(_C.SchedulerConfig, f"{path}.", base.scheduler)
    options = [
        Option("name", prefix + "name", str, base.name),
        *map(option, _C.optimizer_option_names()),
        Option("scheduler", path, hint, base.scheduler, section=scheduler),
    ]
    return Section(OptimizerConfig, options, build)


def _native_hint(default: Any, try_value: Callable[[Any], object]) -> Custom:
    """C++ knows the option's type. A word is given the first meaning that the type allows."""

    def read(value: Any, key: str) -> Any:
        if isinstance(value, Words) and not value:
            value = True
        meanings = [plain(value)]
        if isinstance(value, Text):
            switch = switch_of(value)
            meanings += [str(value)] if switch is None else [str(value), switch]
        meanings.append(plain(value, untyped))
        errors = []
        for meaning in meanings:
            try:
                try_value(meaning)
            except TypeError as error:
                errors.append(error)
                continue
            except ValueError:
                pass  # It may be right beside the other options, so is judged with them.
            return meaning
        raise ConfigError(f"'{key}' has the wrong type: {errors[0]}")

    return Custom("a value", read, isinstance(default, bool) or default == "auto")
