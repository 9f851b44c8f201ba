"""A model cannot tell channels-last activations from ordinary ones."""

import copy
import ctypes

import pytest
import torch
import torch.nn.functional as F
from support import accelerate, assert_identical, assert_matches_float64, assert_near, routed
from torch import nn
from torch.utils.checkpoint import checkpoint

import stoker


def is_channels_last(y):
    return stoker._C.undisguised(y).is_contiguous(memory_format=torch.channels_last)


def changed(y, write):
    write(y)
    return y


def with_hook(y):
    def erase_first(gradient):
        gradient = gradient.clone()
        gradient[0].view(-1).zero_()
        return gradient

    y.register_hook(erase_first)
    return F.conv2d(y, torch.ones(4, 8, 3, 3).to(y))


def windows(y):
    sample, channel, row, column = y.stride()
    return y.as_strided((3, 8, 5, 2, 6), (sample, channel, row, row, column)).clone()


def with_hook_before_a_view(y):
    y.register_hook(lambda gradient: gradient.view(3, -1).flip(0).view_as(gradient))
    return y.relu().view(3, -1)


def with_hook_on_data(y):
    def erase_some(gradient):
        gradient.data.flatten(1)[:, :50] = 0

    y.register_hook(erase_some)
    return F.conv2d(y, torch.ones(4, 8, 3, 3).to(y))


def with_data_taken_first(y):
    data = y.data
    y.view(-1)[:50].zero_()
    return y * data


USES = {
    "view": lambda y: y.view(len(y), -1),
    "view after an op that saves its output": lambda y: y.tanh().view(-1),
    "view of a slice": lambda y: y[1:].view(-1, 4),
    "view after pooling and joining": lambda y: torch.cat([F.max_pool2d(y, 2)] * 2, 1).view(3, -1),
    "view after a gate": lambda y: (y * y.mean((2, 3), keepdim=True).sigmoid()).view(24, -1),
    "view after growing from one pixel": lambda y: F.interpolate(
        F.adaptive_avg_pool2d(y, 1), 4
    ).view(-1),
    "view as another type": lambda y: torch.view_as_complex(y.view(3, 8, 6, 3, 2)).abs(),
    "channel shuffle": lambda y: (
        y.view(3, 2, 4, 6, 6).transpose(1, 2).contiguous().view(3, 8, 6, 6)
    ),
    "view of the user's own layout": lambda y: (
        y.to(memory_format=torch.channels_last).permute(0, 2, 3, 1).view(-1)
    ),
    "view and then in place": lambda y: y.view(3, 8, -1).view(3, -1).relu_(),
    "write through a view": lambda y: changed(y, lambda y: y[1:].view(-1).zero_()),
    "write through flatten": lambda y: changed(y, lambda y: y.flatten(1)[:, :50].mul_(2)),
    "write through data": lambda y: changed(y, lambda y: y.data.clamp_(min=0)),
    "write through a view of data": lambda y: changed(
        y, lambda y: y.data.flatten(1)[:, :50].zero_()
    ),
    "write through data to what is saved": lambda y: (
        changed(y.relu(), lambda y: y.data.view(-1)[:300].zero_()) + 1
    ),
    "write through data in a hook": with_hook_on_data,
    "view in a hook, after an op that saves its output": with_hook_before_a_view,
    "write under data": with_data_taken_first,
    "write to raw memory": lambda y: changed(
        y, lambda y: ctypes.memset(y.data_ptr(), 0, 50 * y.element_size())
    ),
    "in place, twice": lambda y: changed(y, lambda y: y.add_(y).relu_()),
    "out": lambda y: torch.add(y.detach(), 1, out=F.conv2d(y.detach(), y.new_ones(8, 8, 1, 1))) * y,
    "strides that are assumed": lambda y: y.as_strided((3, 8, 5, 2, 6), (288, 36, 6, 6, 1)).clone(),
    "the user's own layout, by contiguous": lambda y: (
        y.contiguous(memory_format=torch.channels_last).permute(0, 2, 3, 1).view(-1)
    ),
    "new tensors like it": lambda y: y * y.new_tensor([2.0]) + y.new(6).fill_(1),
    "vmap": torch.vmap(lambda image: image.relu().view(-1)),
    "func.grad": torch.func.grad(lambda y: y.relu().view(-1).cumsum(0).square().mean()),
    "write under a view": lambda y: y.view(3, -1) * y.mul_(2).sum(),
    "write through a view in a hook": with_hook,
    "strides that were read": windows,
    "instance norm of one sample": lambda y: F.conv2d(
        F.instance_norm(y[:1]), torch.eye(8).to(y)[:, :, None, None].repeat(1, 1, 3, 3)
    ),
    "nll_loss": lambda y: F.nll_loss(y.sigmoid().log(), torch.ones(3, 6, 6).long()),
    "max_pool3d": lambda y: F.max_pool3d(y, (2, 1, 1)),
}


@pytest.mark.parametrize("name", USES)
def test_a_use_of_a_convolutions_output_gives_torchs_result(name):
    def function(x, weight):
        y = F.conv2d(x, weight, padding=1)
        assert y.stride() == (288, 36, 6, 1)
        assert is_channels_last(y) == (y.dtype == torch.float32)
        return USES[name](y)

    assert_matches_float64(
        function, [torch.randn(3, 4, 6, 6), torch.randn(8, 4, 3, 3) / 6], tolerance=5e-6
    )


def test_tensors_that_leave_the_scope_can_be_viewed():
    model, x = nn.Conv2d(4, 8, 3), torch.randn(3, 4, 6, 6, requires_grad=True)
    with routed():
        y = model(x)
        (gradient,) = torch.autograd.grad(y.square().sum(), x)
    assert_near(y.view(3, -1), model(x).view(3, -1), 1e-6)
    assert gradient.view(-1).shape == (x.numel(),)
    accelerator = accelerate(model)
    accelerator.step(x, lambda m, x: {"loss": m(x).sum(), "y": m(x)})
    assert_near(accelerator.last_output["y"].view(3, -1), y.view(3, -1), 1e-6)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("kernels", [True, False])
def test_a_later_view_does_not_change_what_a_checkpoint_recomputes(reentrant, kernels):
    model, x = nn.Conv2d(4, 8, 3), torch.randn(3, 4, 6, 6)

    def noisy(y):
        return (F.dropout(y, 0.5) * torch.rand_like(y)).square()

    def gradient(run):
        torch.manual_seed(1)
        model.zero_grad()
        with routed(kernels=kernels):
            y = model(x)
            (run(y).sum() + y.view(3, -1).mean()).backward()
        return model.weight.grad

    assert_near(
        gradient(lambda y: checkpoint(noisy, y, use_reentrant=reentrant)), gradient(noisy), 1e-6
    )


@pytest.mark.parametrize("kernels", [True, False])
def test_group_norm_keeps_its_digits_when_the_mean_is_large(kernels):
    model, x = nn.Sequential(nn.Conv2d(4, 4, 3), nn.GroupNorm(2, 4)), torch.randn(3, 4, 20, 20)
    model[0].bias.data.fill_(100)
    with routed(kernels=kernels):
        ours = model(x)
    assert_near(ours, model.double()(x.double()), 1e-4)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("channels_last", [True, False])
def test_the_layout_lasts_through_the_usual_layers(kernels, channels_last):
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU6(inplace=True),
        nn.MaxPool2d(2),
        nn.Dropout(0.0),
        nn.Conv2d(16, 16, 1),
        nn.SiLU(),
        nn.Upsample(scale_factor=2),
    )
    with routed(kernels=kernels, channels_last=channels_last):
        y = model(torch.randn(4, 3, 8, 8))
        assert is_channels_last(y + y * 2) == channels_last


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it of any input.
def test_a_compiled_submodule_takes_an_activation_with_one_graph():
    graphs = []
    tail = torch.compile(
        lambda y: y.relu().view(3, -1) * y.new_tensor(1),
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    model = nn.Conv2d(4, 8, 3)
    for x in torch.randn(3, 3, 4, 6, 6):
        with routed():
            ours = tail(model(x))
        assert_near(ours, model(x).relu().view(3, -1), 1e-6)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "two",
    [
        lambda x: x.new_tensor(2),
        lambda x: (x + 1).new_tensor(2),
        lambda x: torch.Tensor.new_tensor(x, 2),
        lambda x: x.new([2.0]),
    ],
)
def test_the_wrapped_constructors_still_compile_for_a_subclass(two):
    class Image(torch.Tensor):
        pass

    double = torch.compile(lambda x: x * two(x), backend="eager", fullgraph=True)
    assert double(torch.ones(2).as_subclass(Image)).tolist() == [2, 2]


class Attending(nn.Module):
    """Views its input, which its own GroupNorm and the block before have used as it was."""

    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.GroupNorm(2, 16), nn.Conv2d(16, 16, 3, padding=1)

    def forward(self, x):
        y = self.mix(F.silu(self.norm(x)))
        return y * x.view(len(x), 16, -1).mean(2)[..., None, None] + y


class AttendingFirst(Attending):
    def forward(self, x):
        x.view(-1)
        return super().forward(x)


@pytest.mark.parametrize("block", [Attending, AttendingFirst])
@pytest.mark.parametrize("options", [{"gradient_checkpointing": True}, {"memory_budget": "1GiB"}])
def test_recomputing_and_planning_change_no_bit_when_an_input_is_viewed(options, block):
    def trained(**options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 16, 1), block(), block(), block())
        accelerate(model, **options).step(torch.randn(6, 3, 8, 8), lambda m, x: m(x).tanh().mean())
        return model.state_dict()

    assert_identical(trained(**options), trained())


def test_the_weights_keep_their_layout():
    model = nn.Conv2d(4, 8, 3)
    plain, x = copy.deepcopy(model), torch.randn(3, 4, 6, 6)
    accelerate(model).step(x, lambda m, x: m(x).square().mean())
    plain(x).square().mean().backward()
    torch.testing.assert_close(model.weight.view(-1), (plain.weight - plain.weight.grad).view(-1))
    assert model(x).is_contiguous()


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_transposed_convolution_that_onednn_declines_matches_float64(
    set_threads, threads, is_first
):
    """torch's own kernel then slices its input on each of its worker threads."""

    def upsample(x, first, second):
        x = x if is_first else F.conv2d(x, first).tanh()
        return F.conv_transpose2d(x, second, output_padding=1, dilation=2) + first.mean()

    set_threads(threads)
    assert_matches_float64(
        upsample,
        [torch.randn(8, 16, 12, 12), torch.randn(16, 16, 1, 1) / 4, torch.randn(16, 4, 3, 3)],
    )
