"""Where routing applies, and how it lives with the rest of torch."""

import contextlib
import itertools
import threading

import pytest
import torch
import torch.nn.functional as F
from support import accelerate, assert_identical, assert_near, routed, run_python
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint


def test_outside_the_scope_results_are_those_of_a_process_without_stoker():
    result = run_python("""
        import torch, torch.nn.functional as F
        from torch import nn

        def run():
            torch.manual_seed(0)
            model = nn.Sequential(
                nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.SiLU(), nn.Flatten(2),
                nn.TransformerEncoderLayer(64, 2, 96, activation="gelu"), nn.Flatten(),
            )
            loss = F.cross_entropy(model(torch.randn(8, 16, 8, 8)), torch.arange(8))
            loss.backward()
            return [loss, *(parameter.grad for parameter in model.parameters())]

        before = run()
        import stoker
        model = nn.Linear(1, 1)
        with stoker.Accelerator(model, torch.optim.SGD(model.parameters()), device="cpu").scope():
            assert not torch.equal(run()[0], before[0])
        torch.testing.assert_close(run(), before, rtol=0, atol=0)
    """)
    assert result.returncode == 0, result.stderr


def test_a_scope_belongs_to_its_thread_and_the_innermost_wins():
    def drop():
        F.dropout(torch.ones(9))

    with routed() as outer:
        thread = threading.Thread(target=drop)
        thread.start()
        thread.join()
        with routed(kernels=False):
            drop()
        assert outer.report().ops == {}
        drop()
    assert outer.report().ops["dropout"].taken == 1


def held_open(accelerator):
    with accelerator.scope():
        yield


def assert_outside_any_scope(accelerators):
    before = [accelerator.report().ops for accelerator in accelerators]
    assert F.linear(torch.ones(4, 4), torch.ones(4, 4)).dtype == torch.float32
    assert [accelerator.report().ops for accelerator in accelerators] == before
    assert torch.is_autocast_cache_enabled()


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_scopes_may_end_in_any_order(order):
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16}
    names = ["bf16", "fp16", "bf16"]
    accelerators = [accelerate(nn.Linear(1, 1), dtype=name) for name in names]
    scopes = dict(enumerate(map(held_open, accelerators)))
    for scope in scopes.values():
        next(scope)
    for index in order:
        assert F.linear(torch.ones(4, 4), torch.ones(4, 4)).dtype == dtypes[names[max(scopes)]]
        scopes.pop(index).close()
    assert_outside_any_scope(accelerators)


def test_another_thread_may_end_a_scope():
    accelerator = accelerate(nn.Linear(1, 1))
    scope = held_open(accelerator)
    next(scope)
    thread = threading.Thread(target=scope.close)
    thread.start()
    thread.join()
    assert_outside_any_scope([accelerator])


def block(x, weight):
    mixed = F.scaled_dot_product_attention(x, x, x, dropout_p=0.25)
    return F.dropout(F.gelu(mixed @ weight), 0.5)


def checkpointed(*kinds):
    def run(x, weight, depth=0):
        if depth == len(kinds):
            return block(x, weight)
        inner = lambda x, weight: F.dropout(run(x, weight, depth + 1), 0.1)  # noqa: E731
        return checkpoint(inner, x, weight, use_reentrant=kinds[depth])

    def plain(x, weight):
        y = block(x, weight)
        for _ in kinds:
            y = F.dropout(y, 0.1)
        return y

    return run, plain


@pytest.mark.parametrize("kinds", [(True,), (False,), (True, True), (True, False), (False, True)])
@pytest.mark.parametrize(
    ("forward_inside", "backward_inside"), [(True, True), (True, False), (False, True)]
)
def test_a_checkpoint_recomputes_the_same_masks_wherever_backward_runs(
    kinds, forward_inside, backward_inside
):
    def gradients(function):
        torch.manual_seed(0)
        leaves = torch.randn(2, 3, 9, 16).requires_grad_(), torch.randn(16, 16).requires_grad_()
        with routed("dropout") if forward_inside else contextlib.nullcontext():
            loss = function(*leaves).square().sum()
        with routed() if backward_inside else contextlib.nullcontext():
            loss.backward()
        return [leaf.grad for leaf in leaves]

    with_checkpoint, without = checkpointed(*kinds)
    for ours, expected in zip(gradients(with_checkpoint), gradients(without), strict=True):
        assert_near(ours, expected, 1e-6)


def mixed_loss(x, weight):
    images = F.conv2d(x, weight, padding=1)
    images = F.silu(F.batch_norm(F.group_norm(images, 4), None, None, training=True))
    rows = F.rms_norm(F.layer_norm(images.flatten(2), (64,)), (64,))[:, None]
    mixed = F.scaled_dot_product_attention(rows, rows, F.gelu(rows), is_causal=True)
    logits = (mixed.softmax(-1) @ mixed.mT).flatten(1)
    return F.cross_entropy(logits, torch.tensor([3, 7]), label_smoothing=0.1)


def second_order(x, weight):
    weight = weight.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(mixed_loss(x, weight), weight, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), weight)[0]


def forward_mode(x, weight):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(weight, weight.flip(0))
        return forward_ad.unpack_dual(mixed_loss(x, dual)).tangent


def batched_gradients(x, weight):
    weight = weight.detach().requires_grad_()
    factors = torch.tensor([1.0, -2.0], dtype=x.dtype)
    return torch.autograd.grad(mixed_loss(x, weight), weight, factors, is_grads_batched=True)[0]


def per_sample_gradients(x, weight):
    return torch.vmap(torch.func.grad(mixed_loss, 1), (0, None))(torch.stack([x, -x]), weight)


def inference(x, weight):
    with torch.inference_mode():
        return mixed_loss(x, weight)


def offloaded(x, weight):
    weight = weight.detach().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.clone(), lambda t: t):
        loss = mixed_loss(x, weight)
    return torch.autograd.grad(loss, weight)[0]


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    "use",
    [second_order, forward_mode, batched_gradients, per_sample_gradients, inference, offloaded],
)
def test_other_uses_of_autograd_give_torchs_results(use):
    x, weight = torch.randn(2, 16, 8, 8), torch.randn(16, 16, 3, 3) / 8
    math = nn.attention.SDPBackend.MATH  # torch's fused attention has first derivatives only.
    with nn.attention.sdpa_kernel(math):
        expected = use(x.double(), weight.double())
    with (
        routed(),
        nn.attention.sdpa_kernel(math) if use is forward_mode else contextlib.nullcontext(),
    ):
        ours = use(x, weight)
    assert_near(ours, expected, 1e-4)


def test_under_autocast_products_stay_in_the_narrow_type():
    x, layer = torch.randn(8, 8), nn.Linear(8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        expected = layer(x)
        with routed():
            assert_identical(layer(x), expected)


def test_a_model_can_be_traced_for_compilation_inside_the_scope():
    def loss(x):
        return F.cross_entropy(F.dropout(x @ x, 1e-9), torch.arange(4))

    x = torch.randn(4, 4, requires_grad=True)
    with routed():
        compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)(x)
        (ours,) = torch.autograd.grad(compiled, x)
    assert_near(ours, torch.autograd.grad(loss(x), x)[0], 1e-5)


def test_the_profiler_may_start_inside_a_scope_and_stop_outside():
    profiler = torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True
    )
    with routed():
        profiler.start()
        torch.ones(4, 4) @ torch.ones(4, 4)
    profiler.stop()
    assert "aten::mm" in {event.key for event in profiler.key_averages()}


@pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "node_creation_hook"), reason="this torch has no such hook"
)
def test_node_creation_hooks_still_run_once_a_budget_has_fronted_the_engine():
    accelerate(nn.Linear(4, 4), memory_budget="1GiB").step(
        torch.ones(2, 4), lambda m, x: m(x).sum()
    )
    made = []
    with torch.autograd.graph.node_creation_hook(made.append):
        y = torch.ones(2, requires_grad=True).exp()
    assert y.grad_fn in made
