"""A layer whose experts a mesh with "ep" spreads over its ranks."""

from torch import Tensor, nn

from stoker import _C


class MixtureOfExperts(nn.Module):
    """A layer that sends each token to its `top_k` experts, which are GELU feed-forward layers.

    Their outputs are weighted by the router's probabilities among those. No token is dropped. A
    mesh with `"ep"` spreads the experts over its ranks.
    """

    def __init__(self, d_model: int, d_hidden: int, num_experts: int, top_k: int = 2) -> None:
        super().__init__()
        weights = _C.new_experts(d_model, d_hidden, num_experts, top_k)
        self.router, self.experts_up, self.experts_down = map(nn.Parameter, weights)
        self.top_k = top_k

    def forward(self, x: Tensor) -> Tensor:
        """The output alone, for an input whose last size is `d_model`."""
        return self.mix(x)[0]

    def mix(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the Switch Transformer's load-balancing loss over this rank's tokens."""
        return _C.mix_experts(x, self.router, self.experts_up, self.experts_down, self.top_k)
