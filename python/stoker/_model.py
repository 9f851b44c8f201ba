"""What only Python can tell about a model."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def persistent_buffers(model: nn.Module) -> list[tuple[str, Tensor]]:
    found: dict[int, tuple[str, Tensor]] = {}
    for path, module in model.named_modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                found.setdefault(id(buffer), (f"{path}.{name}" if path else name, buffer))
    return list(found.values())


def switch_mode(model: nn.Module, training: bool) -> Callable[[], None]:
    modes = [(module, module.training) for module in model.modules()]
    model.train(training)

    def restore() -> None:
        for module, mode in modes:
            module.training = mode

    return restore


def check_initialised(model: nn.Module) -> None:
    for name, parameter in model.named_parameters() if isinstance(model, nn.Module) else ():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"'{name}' has no values to average yet; run the model once first")


def float_tensors(layer: nn.Module) -> list[Tensor]:
    tensors: list[Tensor] = [*layer.parameters(), *layer.buffers()]
    return [tensor for tensor in tensors if tensor.is_floating_point()]


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [
        module
        for module in model.modules()
        if isinstance(module, _BatchNorm) and module.training and module.track_running_stats
    ]
