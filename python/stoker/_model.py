"""What only Python can tell about a model, and how to call it on a batch."""

import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import _IncompatibleKeys

from stoker import _C
from stoker._state import Weights

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model within torch.compile's, RAMVRAMModel's and the data-parallel wrappers."""
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return unwrapped(model.module)
    inner = model._modules.get("_orig_mod", model._modules.get("_offloaded"))
    return model if inner is None else unwrapped(inner)


def bare(name: str) -> str:
    """Without the prefix that torch.compile gives a submodule."""
    return name.replace("_orig_mod.", "")


def parameters(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [(bare(name), tensor) for name, tensor in unwrapped(model).named_parameters()]


def state_dict(model: nn.Module) -> dict[str, Any]:
    """A lazy layer's tensors are None until it has run."""
    entries = unwrapped(model).state_dict().items()
    return Weights((bare(key), None if nn.parameter.is_lazy(v) else v) for key, v in entries)


def _load_in_one_pass(model: nn.Module, given: Any) -> None:
    """What `model.load_state_dict(given, strict=False)` does, with the same hooks.

    torch searches all of a module's keys for each of its children, which is quadratic in a long
    list of layers or experts.
    """
    metadata = given._metadata or {}
    keys, errors = _IncompatibleKeys([], []), list[str]()

    def load(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
        own = metadata.get(prefix[:-1], {})
        module._load_from_state_dict(state, prefix, own, True, *keys, errors)  # May rename keys.
        by_child = defaultdict(list)
        for key in state if module._modules else ():
            by_child[key[len(prefix) :].partition(".")[0]].append(key)
        for name, child in module._modules.items():
            if child is not None:
                inner, near = f"{prefix}{name}.", by_child[name.partition(".")[0]]
                load(child, {key: state[key] for key in near if key.startswith(inner)}, inner)
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, keys)

    load(model, given, "")
    if errors:
        heading = f"Error(s) in loading state_dict for {type(model).__name__}:"
        raise RuntimeError("\n\t".join([heading, *errors]))


def load_state_dict(model: nn.Module, state: dict[str, Any]) -> None:
    model = unwrapped(model)
    live = model.state_dict()
    given: Any = OrderedDict((name, state[bare(name)]) for name in live if bare(name) in state)
    for name in [name for name in given if given[name] is None and isinstance(live[name], Tensor)]:
        del given[name]
    given._metadata = getattr(live, "_metadata", None)  # Else layers take it for an old format.
    # By its module's globals, since a library may have replaced the method on `nn.Module` itself.
    is_torchs = getattr(model.load_state_dict, "__globals__", None) is vars(nn.modules.module)
    try:
        if is_torchs:
            _load_in_one_pass(model, given)
        else:
            model.load_state_dict(given, strict=False)
    except RuntimeError as error:
        raise ValueError(f"the weights do not fit the model: {error}") from None


def persistent_buffers(model: nn.Module) -> list[tuple[str, Tensor]]:
    found: dict[int, tuple[str, Tensor]] = {}
    for path, module in unwrapped(model).named_modules():
        for name, buffer in module._buffers.items():
            if buffer is None or nn.parameter.is_lazy(buffer):
                continue
            if name not in module._non_persistent_buffers_set:
                found.setdefault(id(buffer), (bare(f"{path}.{name}") if path else name, buffer))
    return list(found.values())


def all_buffers(model: nn.Module) -> list[tuple[str, Tensor]]:
    named = unwrapped(model).named_buffers()
    return [(name, buffer) for name, buffer in named if not nn.parameter.is_lazy(buffer)]


def switch_mode(model: nn.Module, training: bool) -> Callable[[], None]:
    modes = [(module, module.training) for module in model.modules()]

    def restore() -> None:
        for module, mode in modes:
            module.training = mode

    try:
        model.train(training)
    except BaseException:
        restore()
        raise
    return restore


def modes(model: nn.Module) -> list[tuple[str, bool]]:
    named = unwrapped(model).named_modules()
    return [*{bare(name): module.training for name, module in named}.items()]


def set_modes(model: nn.Module, modes: list[tuple[str, bool]]) -> None:
    """By `train`, parents first, since a layer may do more there, as one that merges adapters."""
    wanted = dict(modes)
    if model.training != wanted.get("", model.training):
        model.train(wanted[""])
    for name, module in unwrapped(model).named_modules():
        if module.training != wanted.get(bare(name), module.training):
            module.train(not module.training)


def wake_pretrained(model: nn.Module) -> None:
    """Put a pretrained part that is to be trained into training mode.

    `from_pretrained` leaves it in evaluation mode, where a wrapper that is made later hides that.
    """
    modules: list[Any] = list(model.modules()) if model.training else []
    for module in modules:
        base = module.get_base_model() if hasattr(type(module), "get_base_model") else module
        is_in_eval_mode = hasattr(type(base), "from_pretrained") and not base.training
        if is_in_eval_mode and any(parameter.requires_grad for parameter in module.parameters()):
            module.train()


def keep_attributes(model: nn.Module) -> Callable[[], None]:
    return _C.Attributes([model]).restore


def check_initialised(model: nn.Module, action: str = "average") -> None:
    for name, parameter in model.named_parameters() if isinstance(model, nn.Module) else ():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"'{name}' has no values to {action} yet; run the model once first")


def float_tensors(layer: nn.Module) -> list[Tensor]:
    tensors: list[Tensor] = [*layer.parameters(), *layer.buffers()]
    return [tensor for tensor in tensors if tensor.is_floating_point()]


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [
        module
        for module in model.modules()
        if isinstance(module, _BatchNorm) and module.training and module.track_running_stats
    ]


def default_forward(model: nn.Module, has_loss_fn: bool) -> Callable[[nn.Module, Any], Any]:
    """Fits the batch to the model's signature, by the rule in docs/trainer.md."""
    try:
        parameters = list(inspect.signature(unwrapped(model).forward).parameters.values())
    except ValueError:  # A built-in, or a traced module.
        parameters = []
    names = {parameter.name for parameter in parameters}
    positional = [parameter for parameter in parameters if parameter.kind in _POSITIONAL]
    required = [parameter.name for parameter in positional if parameter.default is parameter.empty]
    kinds = {parameter.kind for parameter in parameters}
    takes_any_keyword = inspect.Parameter.VAR_KEYWORD in kinds
    takes_any_number = inspect.Parameter.VAR_POSITIONAL in kinds
    takes_one = len(positional) == 1 and not takes_any_number
    inputs = max(len(required), 1)
    could_take_more = takes_any_number or len(positional) > inputs

    def forward(model: nn.Module, batch: Any) -> Any:
        if required == ["batch"]:
            return model(batch)
        if isinstance(batch, Mapping) and batch.keys() >= set(required):
            takes_all = takes_any_keyword or not has_loss_fn
            return model(
                **{key: value for key, value in batch.items() if takes_all or key in names}
            )
        if isinstance(batch, (list, tuple)):
            if has_loss_fn and could_take_more and len(batch) > inputs + 1:
                raise ValueError(
                    f"the batch has {len(batch)} entries, and the model needs {inputs} but takes "
                    "more, so the rest may be inputs, such as a mask, or targets; pass a "
                    "forward_fn, or make the batch a dict with the names that the model takes"
                )
            if has_loss_fn:  # The rest are targets.
                return model(*batch[:inputs])
            if len(batch) == 1 or not takes_one:
                return model(*batch)
        return model(batch)

    return forward
