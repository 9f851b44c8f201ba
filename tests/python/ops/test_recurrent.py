import copy

import pytest
import torch
from partition import assert_fills_the_threads
from support import accelerate, assert_identical, assert_near, routed
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

KINDS = {"lstm": nn.LSTM, "gru": nn.GRU}
each_kind = pytest.mark.parametrize("kind", KINDS)


def flat(output, states):
    output = output.data if isinstance(output, nn.utils.rnn.PackedSequence) else output
    return [output, *(states if isinstance(states, tuple) else [states])]


def outcome(model, x, lengths=None, dtype=torch.float32, used=slice(None)):
    """The outputs, and the gradients of the input, the first states and every weight."""
    model = copy.deepcopy(model).to(dtype)
    random = torch.Generator().manual_seed(1)

    def draw(shape):
        return torch.randn(shape, generator=random).to(dtype)

    x = x.to(dtype).detach().requires_grad_()
    runs = model.num_layers * (1 + model.bidirectional)
    shape = (runs, x.shape[0 if model.batch_first else 1], model.hidden_size)
    states = [draw(shape).requires_grad_() for _ in range(1 + isinstance(model, nn.LSTM))]
    given = x if lengths is None else pack_padded_sequence(x, lengths, model.batch_first, False)
    outputs = flat(*model(given, tuple(states) if len(states) == 2 else states[0]))
    upstream = [draw(output.shape) for output in outputs]
    leaves = [x, *states, *model.parameters()]
    return [*outputs, *torch.autograd.grad(outputs[used], leaves, upstream[used])]


def assert_matches(kind, model, x, lengths=None, **options):
    expected = outcome(model, x, lengths, torch.float64, **options)
    with routed(kind):
        ours = outcome(model, x, lengths, **options)
    for got, wanted in zip(ours, expected, strict=True):
        assert_near(got, wanted, 2e-6)


@each_kind
@pytest.mark.parametrize(
    ("hidden", "batch", "options"),
    [
        (1, 2, {}),
        (37, 13, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (64, 7, {"bias": False}),
        (243, 9, {"bidirectional": True}),  # Threads meet after each step.
    ],
)
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.usefixtures("variant")
def test_layers_match_float64(kind, hidden, batch, options, is_packed):
    model = KINDS[kind](10, hidden, **options)
    x = torch.randn((batch, 6, 10) if model.batch_first else (6, batch, 10))
    assert_matches(kind, model, x, torch.randint(1, 7, (batch,)) if is_packed else None)


@each_kind
@pytest.mark.parametrize("used", [slice(1), slice(-1, None)])
def test_a_loss_may_use_only_the_output_or_only_the_last_state(kind, used):
    assert_matches(kind, KINDS[kind](5, 20, 2), torch.randn(30, 3, 5), used=used)


@each_kind
@pytest.mark.parametrize("scale", [1e-4, 100])
def test_tiny_and_saturated_gates_are_accurate(kind, scale):
    model, x = KINDS[kind](1, 20, bias=False), torch.randn(1, 4, 1) * scale
    with routed(kind):
        ours = model(x)[0]
    assert_near(ours, model.double()(x.double())[0], 2e-6)


@each_kind
@pytest.mark.parametrize("hidden", [40, 250])
def test_bits_do_not_depend_on_the_threads(kind, hidden, set_threads):
    model, x = KINDS[kind](8, hidden, bidirectional=True, bias=False), torch.randn(5, 14, 8)
    lengths = torch.randint(1, 6, (14,))
    runs = []
    for threads in (1, 5):
        set_threads(threads)
        with routed(kind):
            runs.append(outcome(model, x, lengths))
    assert_identical(*runs)


@each_kind
def test_results_have_torchs_strides_and_may_be_changed_in_place(kind):
    model, x = KINDS[kind](4, 6, 2, batch_first=True), torch.randn(3, 5, 4)
    expected = flat(*model(x))
    with routed(kind):
        ours = flat(*model(x))
        assert model(x[0])[0].shape == (5, 6)
        sum(output.mul_(2).sum() for output in ours).backward()
    assert [output.stride() for output in ours] == [output.stride() for output in expected]


@each_kind
def test_a_nan_stays_in_its_own_sequence(kind):
    model, x = KINDS[kind](4, 18), torch.randn(5, 3, 4)
    x[2, 1, 0] = torch.nan
    expected = outcome(model, x, dtype=torch.float64)
    with routed(kind):
        ours = outcome(model, x)
    assert_identical([got.isnan() for got in ours], [wanted.isnan() for wanted in expected])


@each_kind
def test_dropout_falls_between_the_layers_in_training_only(kind):
    model, x = KINDS[kind](4, 16, 2, dropout=0.5), torch.randn(5, 3, 4)
    with routed(kind, "dropout"):
        output, last = flat(*model(x))[:2]
        calm_output, calm_last = flat(*model.eval()(x))[:2]
    assert_identical(last[0], calm_last[0])
    assert (output != 0).all()
    assert (output - calm_output).abs().max() > 1e-3
    assert_near(calm_output, model(x)[0], 2e-6)


@each_kind
def test_second_derivatives_of_a_layer_that_is_used_twice(kind):
    def penalty_gradients(model, x):
        x = x.clone().requires_grad_()
        output, _ = model(*model(x))
        first = torch.autograd.grad(
            output.square().sum(), [x, *model.parameters()], None, True, True
        )
        penalty = sum(gradient.square().sum() for gradient in first)
        return [*first, *torch.autograd.grad(penalty, [x, *model.parameters()])]

    model, x = KINDS[kind](5, 5), torch.randn(4, 3, 5)
    with routed(kind):
        ours = penalty_gradients(model, x)
    for got, wanted in zip(ours, penalty_gradients(model.double(), x.double()), strict=True):
        assert_near(got, wanted, 2e-6)


def test_batched_gradients_and_forward_mode():
    model, x = nn.GRU(3, 4), torch.randn(3, 2, 3)

    def derivatives():
        jacobian = torch.autograd.functional.jacobian(lambda x: model(x)[0], x, vectorize=True)
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x, torch.ones_like(x))
            return jacobian, torch.autograd.forward_ad.unpack_dual(model(dual)[0]).tangent

    with routed():
        ours = derivatives()
    torch.testing.assert_close(ours, derivatives())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.usefixtures("variant")  # So that the kernel's own check runs within the block.
def test_recomputation_gives_the_same_bits(reentrant):
    model, x = nn.LSTM(4, 8, 2, dropout=0.3), torch.randn(5, 3, 4, requires_grad=True)

    def gradients(run):
        torch.manual_seed(1)
        model.zero_grad()
        with routed("lstm"):
            run(lambda x: model(x)[0]).square().sum().backward()
        return [weight.grad for weight in model.parameters()]

    recomputed = gradients(lambda block: checkpoint(block, x, use_reentrant=reentrant))
    assert_identical(recomputed, gradients(lambda block: block(x)))


@pytest.mark.parametrize(("kind", "is_packed"), [("gru", False), ("gru", True), ("lstm", True)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.usefixtures("variant")
def test_autocast_gives_torchs_types(kind, is_packed, dtype):
    model, x = KINDS[kind](4, 8), torch.randn(5, 3, 4).to(dtype)
    given = pack_padded_sequence(x, [5, 4, 2]) if is_packed else x
    with torch.autocast("cpu", torch.bfloat16):
        expected = flat(*model(given))
    with routed(kind, dtype="bf16"):
        ours = flat(*model(given))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0.02)


@each_kind
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.usefixtures("tile")
def test_with_bf16_tiles_the_large_matmuls_are_rounded(kind, is_packed):
    model, x = KINDS[kind](40, 33, 2, bidirectional=True), torch.randn(9, 7, 40)
    lengths = torch.randint(1, 9, (7,)) if is_packed else None
    expected = outcome(model, x, lengths, torch.float64)
    with routed(kind, dtype="bf16"):
        ours = outcome(model, x, lengths)
    for got, wanted in zip(ours, expected, strict=True):
        assert_near(got, wanted, 2 * torch.finfo(torch.bfloat16).eps)


@each_kind
@pytest.mark.usefixtures("tile")
def test_with_bf16_tiles_the_recurrence_is_fp32(kind):
    model, x = KINDS[kind](40, 33), torch.randn(30, 7, 40)
    with routed(kind, dtype="bf16"):
        ours = model(x)[0]
    with torch.no_grad():
        model.weight_ih_l0.copy_(model.weight_ih_l0.bfloat16())
    expected = model.double()(x.bfloat16().double())[0]
    torch.testing.assert_close(ours.double(), expected, rtol=torch.finfo(ours.dtype).eps, atol=2e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.usefixtures("tile")
def test_with_bf16_tiles_autocast_gives_the_types_of_such_a_cpu(dtype):
    x = torch.randn(5, 3, 4).to(dtype)
    ragged = pack_padded_sequence(x, [5, 4, 2])
    for model, given in [(nn.GRU(4, 8), x), (nn.GRU(4, 8), ragged), (nn.LSTM(4, 8), ragged)]:
        with torch.autocast("cpu", torch.bfloat16):
            expected = flat(*model(given))
        with routed(model.mode.lower(), dtype="bf16"):
            torch.testing.assert_close(flat(*model(given)), expected, rtol=0, atol=0.02)
    # Autocast casts every operand of oneDNN's LSTM, which most CPUs cannot run.
    model = nn.LSTM(4, 8)
    for given in (x, pack_padded_sequence(x, [5, 5, 5])):
        with torch.profiler.profile() as profile:
            model(given.to(torch.float32))
        by_onednn = any("mkldnn_rnn_layer" in event.name for event in profile.events())
        with routed("lstm", dtype="bf16"):
            types = {result.dtype for result in flat(*model(given))}
        assert types == {torch.bfloat16 if by_onednn else dtype}


@each_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights(kind, dtype):
    model, x = KINDS[kind](10, 37, 2).to(dtype), torch.randn(6, 5, 10).to(dtype)
    with routed(kind):
        ours = outcome(model, x, dtype=dtype)
    for got, wanted in zip(ours, outcome(model, x, dtype=torch.float64), strict=True):
        assert got.dtype == dtype
        assert_near(got, wanted, 2 * torch.finfo(dtype).eps)


def test_a_frozen_layers_input_may_be_changed_in_place():
    model = nn.GRU(4, 4).requires_grad_(False)
    leaf = torch.randn(5, 3, 4, requires_grad=True)

    def gradient():
        x = leaf * 2
        x += model(x)[0]
        return torch.autograd.grad(x.square().sum(), leaf)[0]

    with routed("gru"):
        ours = gradient()
    assert_near(ours, gradient(), 2e-6)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_unusual_calls_are_left_to_torch():
    model, x = nn.LSTM(4, 8, proj_size=3), torch.randn(5, 3, 4)
    with routed() as accelerator:
        ours = model(x)[0]
        with pytest.raises(RuntimeError):
            torch.gru(
                x, torch.zeros(1, 3, 8), [torch.ones(24, 5)] * 2, False, 1, 0, True, False, False
            )
    assert accelerator.report().ops["lstm"].taken == 0
    assert_near(ours, model(x)[0], 2e-6)


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_a_trained_model_exports_with_a_dynamic_batch():
    model = nn.LSTM(4, 8, batch_first=True)
    accelerate(model).step(torch.randn(3, 2, 4), lambda model, x: model(x)[0].sum())
    sizes = ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(model, (torch.randn(3, 2, 4),), dynamic_shapes=sizes).module()
    x = torch.randn(5, 2, 4)
    torch.testing.assert_close(exported(x), model(x))


@pytest.mark.parametrize(("hidden", "batch", "both_ways"), [(512, 64, False), (128, 32, True)])
def test_steps_fill_many_threads(hidden, batch, both_ways):
    model, x = nn.LSTM(8, hidden, bidirectional=both_ways), torch.randn(2, batch, 8)
    with routed("lstm"):
        assert_fills_the_threads(
            lambda: model(x)[0].sum().backward(), "Recurrence", "RecurrenceBackward"
        )
