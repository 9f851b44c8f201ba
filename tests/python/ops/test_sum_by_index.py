import torch
from support import routed


def gradient_of_lookup(indices, upstream):
    table = torch.zeros(3, upstream.shape[1], requires_grad=True)
    table[indices].backward(upstream)
    return table.grad


def test_the_gradient_of_indexing_is_summed_in_one_order(set_threads):
    indices, upstream = torch.randint(3, (200_000,)), torch.randn(200_000, 4)
    set_threads(1)
    expected = gradient_of_lookup(indices, upstream)
    set_threads(4)
    with routed():
        assert torch.equal(gradient_of_lookup(indices, upstream), expected)
        assert torch.get_num_threads() == 4
