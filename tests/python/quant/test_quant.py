"""The two block formats, and products that read them."""

import random

import gguf
import pytest
import torch
import torch.nn.functional as F
from offline import import_offline
from support import assert_identical, assert_near, results_and_gradients, scrambled
from torch.autograd import forward_ad

import stoker
from stoker import quant
from stoker.implicit import Array8B, ArrayNF4

bitsandbytes = import_offline("bitsandbytes.functional")

ROWS = {
    "q8_0": (quant.quantize_row_q8_0, quant.dequantize_row_q8_0),
    "nf4": (quant.quantize_row_nf4, quant.dequantize_row_nf4),
}
SHAPES = [(), (1,), (31,), (64,), (65,), (3, 5), (5, 2), (7, 96), (2, 3, 50), (129, 257)]

each_format = pytest.mark.parametrize("format", ROWS)
each_array = pytest.mark.parametrize("array", [Array8B, ArrayNF4])


class ByTorch(torch.Tensor):
    """Not a plain CPU tensor, so it takes the path of other devices."""

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            result = op(*args, **kwargs or {})
            return torch.Tensor._make_subclass(cls, result) if torch.is_tensor(result) else result

    __torch_function__ = torch._C._disabled_torch_function_impl


def hard_values():
    """Blocks of every magnitude, of zeros, and of values that fall on ties."""
    magnitudes = torch.randn(60, 64) * torch.logspace(-44, 6, 60, dtype=torch.float64)[:, None]
    halves = torch.cat([torch.randint(-254, 255, (40, 31)) / 2, torch.full((40, 1), 127.0)], 1)
    levels = bitsandbytes.get_4bit_type("nf4", "cpu")
    bounds = (levels[1:] + levels[:-1]) / 2
    near = [bounds, bounds.nextafter(bounds + 1), bounds.nextafter(bounds - 1), levels, levels[:3]]
    scaled = torch.cat(near) * (torch.rand(200, 1) + 0.5)
    parts = magnitudes.float(), torch.zeros(64), halves, halves * 0.37, torch.cat(near), scaled
    return torch.cat([part.flatten() for part in parts])


def cases():
    generator = random.Random(0)
    yield from (torch.randn(shape) for shape in SHAPES)
    yield from (torch.randn(9, 70).to(dtype) for dtype in (torch.bfloat16, torch.float16))
    yield from (scrambled(generator, 6, generator.randint(1, 90)) for _ in range(10))
    yield from (hard_values(), torch.zeros(70))
    yield from (hard_values()[-size:] for size in range(40, 64))


def gguf_blocks(values):
    padded = F.pad(values.float().flatten(), (0, -values.numel() % 32))
    return gguf.quants.quantize(padded.numpy(), gguf.GGMLQuantizationType.Q8_0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # gguf's, on the smallest scales.
@pytest.mark.parametrize("kind", [torch.Tensor, ByTorch])
def test_q8_0_has_the_bytes_of_gguf(kind, variant):
    for values in cases():
        codes, scales = quant.quantize_row_q8_0(values.as_subclass(kind))
        assert (codes.dtype, codes.shape) == (torch.int8, values.shape)
        padded = F.pad(codes.flatten(), (0, -codes.numel() % 32)).view(-1, 32)
        ours = torch.cat([scales[:, None].view(torch.uint8), padded.view(torch.uint8)], 1)
        theirs = gguf_blocks(values)
        assert ours.flatten().equal(torch.from_numpy(theirs))
        restored = torch.from_numpy(gguf.quants.dequantize(theirs, gguf.GGMLQuantizationType.Q8_0))
        wanted = restored[: values.numel()].view(values.shape)
        assert quant.dequantize_row_q8_0(codes, scales).equal(wanted)


@pytest.mark.parametrize("kind", [torch.Tensor, ByTorch])
def test_nf4_has_the_bytes_of_bitsandbytes(kind, variant):
    for values in cases():
        codes, scales = quant.quantize_row_nf4(values.as_subclass(kind))
        theirs, state = bitsandbytes.quantize_4bit(values.contiguous(), quant_type="nf4")
        assert codes.flatten().equal(theirs.flatten())
        assert scales.flatten().equal(state.absmax)
        halves = torch.stack([theirs.flatten() >> 4, theirs.flatten() & 15], 1).flatten().long()
        wanted = (state.code[halves] * state.absmax.repeat_interleave(64)[: len(halves)]).float()
        restored = quant.dequantize_row_nf4(codes, scales)
        assert restored.equal(wanted[: values.numel()].view(values.shape))


def test_bitsandbytes_restores_what_we_restore():
    values = torch.randn(48, 128)
    theirs = bitsandbytes.dequantize_4bit(*bitsandbytes.quantize_4bit(values, quant_type="nf4"))
    assert_identical(quant.dequantize_row_nf4(*quant.quantize_row_nf4(values)), theirs)


@each_format
@pytest.mark.parametrize("shape", [(0,), (0, 5), (4, 0), (0, 6)])
def test_an_empty_tensor_comes_back(format, shape):
    quantize, dequantize = ROWS[format]
    assert dequantize(*quantize(torch.empty(shape))).shape == shape


@each_format
@pytest.mark.parametrize("kind", [torch.Tensor, ByTorch])
@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_what_is_not_finite_spoils_its_block_alone(format, kind, special, variant):
    values = torch.randn(192)
    values[70] = special
    quantize, dequantize = ROWS[format]
    spoilt = ~dequantize(*quantize(values.as_subclass(kind))).isfinite()
    assert spoilt.nonzero().flatten().equal(torch.arange(64, 96 if format == "q8_0" else 128))


def test_copies_of_nf4_codes_tell_their_shape_or_ask_for_it():
    even, odd = torch.randn(3, 6), torch.randn(3, 5)
    assert quant.dequantize_row_nf4(*map(torch.clone, quant.quantize_row_nf4(even))).shape == (3, 6)
    copies = [part.clone() for part in quant.quantize_row_nf4(odd)]
    with pytest.raises(ValueError, match=r"odd length.*pass shape"):
        quant.dequantize_row_nf4(*copies)
    assert quant.dequantize_row_nf4(*copies, shape=(3, 5)).shape == (3, 5)


def test_wrong_input_is_named():
    codes, scales = quant.quantize_row_q8_0(torch.randn(4, 32))
    with pytest.raises(TypeError, match=r"floating-point.*Long"):
        quant.quantize_row_nf4(torch.arange(4))
    with pytest.raises(TypeError, match="another format"):
        quant.dequantize_row_nf4(codes, scales)
    with pytest.raises(
        ValueError, match=r"\[4, 32\] has 128 bytes of codes and 4 scales.*128 and 3"
    ):
        quant.dequantize_row_q8_0(codes, scales[:3])
    with pytest.raises(RuntimeError, match="negative"):
        quant.dequantize_row_q8_0(codes, scales, (-4, -32))
    with pytest.raises(ValueError, match="did you mean 'q8_0'"):
        quant.straight_through(torch.ones(3), "q8")


@each_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_straight_through_estimator(format, dtype):
    weight = torch.randn(5, 33, dtype=dtype, requires_grad=True)
    quantize, dequantize = ROWS[format]
    rounded = quant.straight_through(weight, format)
    assert_identical(rounded, dequantize(*quantize(weight)).to(dtype))
    upstream = torch.randn_like(weight)
    assert_identical(torch.autograd.grad(rounded, weight, upstream)[0], upstream)


def assert_product_matches(function, weight, inputs, dtype=torch.float32, tolerance=2e-6):
    inputs = [tensor.to(dtype) for tensor in inputs]
    dense = weight.materialize().double()
    expected = results_and_gradients(lambda *x: function(dense, *x), inputs, torch.float64)
    ours = results_and_gradients(lambda *x: function(weight, *x), inputs, dtype)
    for got, wanted in zip(ours, expected, strict=True):
        assert got.dtype == dtype
        assert_near(got, wanted, tolerance)


def linear(weight, x, bias=None):
    return F.linear(x, weight, bias)


@each_array
def test_products_and_gradients_at_any_shape(array, variant, set_threads):
    generator = random.Random(1)
    sizes = [[generator.randint(1, 150) for _ in range(3)] for _ in range(25)]
    for rows, outputs, inputs in [*sizes, (1, 1, 1), (3, 901, 775), (70, 256, 512), (5, 9, 3100)]:
        set_threads(generator.randint(1, 3))
        weight = array(torch.randn(outputs, inputs))
        x, bias = scrambled(generator, rows, inputs), torch.randn(outputs)
        assert_product_matches(linear, weight, [x, bias])


@each_array
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (linear, [(2, 3, 21)]),
        (linear, [(21,), (10,)]),
        (linear, [(0, 21), (10,)]),
        (lambda w, x: x @ w, [(2, 3, 10)]),
        (lambda w, x: x @ w.T, [(3, 21)]),
        (lambda w, x: torch.mm(x, w.t()), [(3, 21)]),
        (lambda w, x: x.matmul(w.transpose(-1, -2).mT), [(3, 10)]),
        (lambda w, x: w @ x, [(2, 21, 3)]),
        (lambda w, x: w @ x, [(21,)]),
        (lambda w, x: torch.mm(w.T, x), [(10, 3)]),
        (lambda w, x, b: torch.addmm(b, x, w), [(3, 10), (21,)]),
        (lambda w, x: F.linear(x, weight=w.to(w.dtype)), [(3, 21)]),
    ],
)
def test_each_spelling_of_a_product_reads_the_codes(array, function, shapes, monkeypatch):
    weight = array(torch.randn(10, 21))
    inputs = [torch.randn(shape) for shape in shapes]
    assert_product_matches(function, weight, inputs)
    monkeypatch.delattr(stoker.implicit._quantized.QuantizedArray, "materialize")
    function(weight, *inputs)


@each_array
@pytest.mark.parametrize("rows", [7, 90])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float16, 2e-3), (torch.float64, 1e-7)]
)
def test_products_in_other_types(array, rows, dtype, tolerance):
    weight = array(torch.randn(777, 1001))  # More than one band.
    assert_product_matches(
        linear, weight, [torch.randn(rows, 1001), torch.randn(777)], dtype, tolerance
    )


@each_array
def test_a_product_follows_autocast_and_may_be_changed_in_place(array):
    weight, x = array(torch.randn(40, 50)), torch.randn(2, 70, 50, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        output = F.linear(x, weight)
    assert output.dtype == torch.bfloat16
    output.mul_(2).sum().backward()
    assert_near(x.grad, 2 * weight.materialize().sum(0).expand_as(x), 1e-2)


@each_array
def test_other_kinds_of_derivative(array):
    weight = array(torch.randn(6, 9))
    dense, x = weight.materialize(), torch.randn(4, 9)

    def derivatives(weight):
        def loss(x):
            return F.linear(x, weight).tanh().sum()

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(loss(forward_ad.make_dual(x, x))).tangent
        hessians = (torch.autograd.functional.hessian(loss, x, vectorize=v) for v in (False, True))
        return tangent, torch.vmap(torch.func.grad(loss))(x), *hessians

    torch.testing.assert_close(derivatives(weight), derivatives(dense))


@each_array
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_neither_pass_holds_a_dequantised_copy(array, dtype):
    weight = array(torch.randn(2048, 2048))
    x = torch.randn(80, 2048, dtype=dtype, requires_grad=True)
    stoker.EMA(torch.nn.Linear(1, 1))  # Installs the pool.
    stoker.reset_pool_peak()
    before = stoker.pool_stats().live_bytes
    F.linear(x, weight).sum().backward()
    growth = stoker.pool_stats().peak_bytes - before
    assert x.grad.nbytes <= growth < 2048 * 2048 * dtype.itemsize / 2


@each_array
def test_a_product_gives_the_same_bits_on_any_number_of_threads(array, set_threads):
    weight, x = array(torch.randn(301, 433)), torch.randn(67, 433)
    results = []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(results_and_gradients(lambda x: F.linear(x, weight), [x], torch.float32))
    assert_identical(results[1:], results[:-1])
