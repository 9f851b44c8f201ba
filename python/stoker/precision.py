"""Mixed precision and loss scaling, for loops that have no Accelerator."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stoker import _C
from stoker._C import LossScaleConfig, Policy
from stoker._types import check_state_of


def check_loss_scale_config(config: object) -> None:
    if config is not None and not isinstance(config, LossScaleConfig):
        raise TypeError(f"expected a LossScaleConfig, but got {config!r}")


class DynamicLossScale:
    """The factor that keeps small fp16 gradients from vanishing.

    It shrinks whenever they overflow, and grows after `growth_interval` updates in a row without.
    """

    def __init__(self, config: LossScaleConfig | None = None) -> None:
        check_loss_scale_config(config)
        self._native = _C.DynamicLossScale(config or LossScaleConfig())

    @classmethod
    def _of(cls, native: _C.DynamicLossScale) -> "DynamicLossScale":
        scale = cls.__new__(cls)
        scale._native = native
        return scale

    @property
    def loss_scale(self) -> float:
        """The present scale."""
        return self._native.state()[0]

    @property
    def config(self) -> LossScaleConfig:
        """A copy of the settings."""
        return self._native.config()

    def scale(self, losses: Any) -> Any:
        """Multiply the floating-point leaves by the scale. 16-bit ones become fp32."""
        return self._native.scale(losses)

    def unscale(self, gradients: Any) -> Any:
        """Divide the floating-point leaves by the scale. 16-bit ones become fp32."""
        return self._native.unscale(gradients)

    def adjust(self, gradients_are_finite: bool | Tensor) -> None:
        """Shrink or grow the scale. Call it once for each update, made or skipped."""
        self._native.adjust(bool(gradients_are_finite))

    def __getstate__(self) -> tuple[LossScaleConfig, dict[str, Any]]:
        return self.config, self.state_dict()

    def __setstate__(self, state: tuple[LossScaleConfig, dict[str, Any]]) -> None:
        DynamicLossScale.__init__(self, state[0])
        self.load_state_dict(state[1])

    def state_dict(self) -> dict[str, Any]:
        """A dict of `loss_scale`, and the `clean_updates` since it last changed."""
        return dict(zip(("loss_scale", "clean_updates"), self._native.state(), strict=True))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        check_state_of("loss scale", state, {"loss_scale", "clean_updates"})
        self._native.load(state["loss_scale"], state["clean_updates"])


class PrecisionHandler:
    """Apply a policy such as `"p=f32,c=bf16,o=f32"` in a loop that has no Accelerator.

    Without `use_dynamic_scale`, the loss scale stays at the config's initial one, or else at 1.
    """

    def __init__(
        self,
        policy: Policy | str | torch.dtype,
        use_dynamic_scale: bool = True,
        loss_scale_config: LossScaleConfig | None = None,
    ) -> None:
        check_loss_scale_config(loss_scale_config)
        self._policy = Policy.from_string(str(policy))
        self._native = _C.PrecisionHandler(self._policy, use_dynamic_scale, loss_scale_config)
        self._is_dynamic = use_dynamic_scale

    def __getstate__(self) -> tuple[Policy, bool, DynamicLossScale]:
        return self._policy, self._is_dynamic, self.loss_scale

    def __setstate__(self, state: tuple[Policy, bool, DynamicLossScale]) -> None:
        policy, is_dynamic, scale = state
        PrecisionHandler.__init__(self, policy, is_dynamic, scale.config)
        self.loss_scale.load_state_dict(scale.state_dict())

    @property
    def policy(self) -> Policy:
        """The policy that it applies."""
        return self._policy

    @property
    def loss_scale(self) -> DynamicLossScale:
        """The scale that training steps use."""
        return DynamicLossScale._of(self._native.loss_scale())

    def cast_params(self, tree: Any) -> Any:
        """Cast the floating-point leaves to the parameters' type. A module is cast in place."""
        if not isinstance(tree, nn.Module):
            return _C.cast_floats(tree, self._policy.param_dtype)
        _C.cast_weights(tree, self._policy.param_dtype)
        return tree

    def cast_for_compute(self, tree: Any) -> Any:
        """Cast the floating-point leaves to the compute type."""
        return _C.cast_floats(tree, self._policy.compute_dtype)

    def cast_for_output(self, tree: Any) -> Any:
        """Cast the floating-point leaves to the output type."""
        return _C.cast_floats(tree, self._policy.output_dtype)

    def inference_wrapper(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `fn` to run in the compute type without gradients, and cast its result."""

        @functools.wraps(fn, updated=())
        def infer(*args: Any, **kwargs: Any) -> Any:
            return self._native.infer((args, kwargs), lambda call: fn(*call[0], **call[1]))

        return infer

    def training_step_wrapper(
        self, fn: Callable[..., Tensor]
    ) -> Callable[..., tuple[Tensor, bool]]:
        """Wrap `fn`, which returns a loss, to run in the compute type with a scaled backward pass.

        The wrapper returns the loss and whether the gradients are finite. If they are, they have
        been added, unscaled, to `.grad`. If not, `.grad` is as it was.
        """

        @functools.wraps(fn, updated=())
        def step(*args: Any, **kwargs: Any) -> tuple[Tensor, bool]:
            return self._native.train((args, kwargs), lambda call: fn(*call[0], **call[1]))

        return step
