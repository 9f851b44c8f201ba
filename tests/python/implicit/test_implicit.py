"""Values that stand in for tensors."""

import copy
from collections import defaultdict
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from support import accelerate, assert_identical, assert_near
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import stoker
from stoker.implicit import Array8B, ArrayNF4, ArrayValue, _rules, implicit, register


@pytest.fixture(autouse=True)
def _own_rules(monkeypatch):
    rules = defaultdict(list, {op: list(rules) for op, rules in _rules._rules.items()})
    monkeypatch.setattr(_rules, "_rules", rules)


class LowRank(ArrayValue):
    def __init__(self, left, right):
        self.left, self.right = left, right

    def materialize(self):
        return self.left @ self.right


class Unmade(ArrayValue):
    """For rules alone."""

    def __init__(self):
        self.shape, self.dtype = (4, 6), torch.float32

    def materialize(self):
        raise AssertionError("materialised")


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient * context.saved_tensors[0]


def factors():
    return [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(4, 2), (2, 6)]
    ]


def as_layer(w):
    layer = nn.Linear(6, 4, bias=False)
    return torch.func.functional_call(layer, {"weight": w}, torch.ones(3, 6, dtype=w.dtype))


FUNCTIONS = [
    lambda w: w @ w.T,
    lambda w: torch.ones(3, 4, dtype=w.dtype) @ w,
    lambda w: (2 - w) / (3 + abs(w)) ** 2 * -w,
    lambda w: w[1:, ::2].sum(0),
    lambda w: torch.cat([w, w.flip(0)], dim=1),
    lambda w: torch.where(w > 0, w, other=w.detach()),
    lambda w: torch.einsum("ij,kj->ik", w, w),
    lambda w: F.layer_norm(w, w.shape[1:]).reshape(w.size(1), -1),
    lambda w: F.embedding(torch.tensor([3, 0]), weight=w),
    lambda w: torch.linalg.svdvals(w)[0] + w.max(1).values,
    lambda w: torch.zeros(4, 6, dtype=w.dtype).add_(w),
    lambda w: torch.ops.aten.tanh.default(w),
    lambda w: checkpoint(torch.sin, w, use_reentrant=False),
]
FOR_REAL_TENSORS = [
    Square.apply,
    lambda w: Square.apply(w) + w,
    lambda w: checkpoint(torch.sin, w, use_reentrant=True),
    lambda w: torch.stack(list(w)) * len(w) if isinstance(w, Tensor) else None,
    lambda w: stoker.linear_cross_entropy(torch.eye(6, dtype=w.dtype)[:2], w, torch.tensor([0, 3])),
    as_layer,
]


def result_and_gradients(function, make):
    torch.manual_seed(0)
    leaves = factors()
    result = function(make(*leaves))
    result.square().sum().backward()
    return result, [leaf.grad for leaf in leaves]


@pytest.mark.parametrize("function", FUNCTIONS + FOR_REAL_TENSORS)
def test_any_function_gives_the_tensors_result_and_gradients(function):
    expected = result_and_gradients(function, torch.matmul)
    torch.testing.assert_close(result_and_gradients(implicit(function), LowRank), expected)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_value_that_is_no_argument_serves_too(function):
    expected = result_and_gradients(function, torch.matmul)
    torch.testing.assert_close(result_and_gradients(function, LowRank), expected)


@pytest.mark.parametrize("function", [Square.apply, torch.sin])
def test_second_derivatives_of_fields_that_depend_on_each_other(function):
    def of_factor(left):
        return implicit(function)(LowRank(left, left.T.tanh()))

    assert torch.autograd.gradcheck(of_factor, factors()[:1])
    assert torch.autograd.gradgradcheck(of_factor, factors()[:1])


def test_a_frozen_value_passes_through_a_reentrant_checkpoint():
    value, x = Array8B(torch.randn(4, 6)), torch.randn(6, requires_grad=True)
    implicit(checkpoint)(F.linear, x, value, use_reentrant=True).sum().backward()
    assert_near(x.grad, value.materialize().sum(0), 1e-6)


def test_under_functorch():
    def gradients(make):
        loss = implicit(lambda w: w.sin().sum())
        return torch.vmap(torch.func.grad(lambda left: loss(make(left, right))))(lefts)

    lefts, right = torch.randn(3, 4, 2), torch.randn(2, 6)
    torch.testing.assert_close(gradients(LowRank), gradients(torch.matmul))


def test_shape_and_dtype_need_no_values():
    @implicit
    def facts(inputs, *, w):
        assert isinstance(inputs["w"][0], Tensor)
        return w.shape, w.dtype, w.device.type, w.ndim, w.numel(), w.size(-1), len(w), repr(w), w

    value = Unmade()
    shown = "Unmade(shape=(4, 6), dtype=torch.float32)"
    wanted = (4, 6), torch.float32, "cpu", 2, 24, 6, 4, shown, value
    assert facts({"w": [value]}, w=value) == wanted


def test_a_shape_that_is_not_set_is_learnt_once_and_follows_the_fields(monkeypatch):
    value, calls = LowRank(*factors()), []
    monkeypatch.setattr(LowRank, "materialize", lambda v: calls.append(1) or v.left @ v.right)
    assert (value.shape, value.dtype, value.requires_grad) == ((4, 6), torch.float64, True)
    assert len(calls) == 1
    value.left = value.left[:3]
    assert value.shape == (3, 6)


@pytest.mark.parametrize("op", [torch.mul, Tensor.mul, Tensor.__mul__, "mul", torch.ops.aten.mul])
def test_a_rule_serves_each_spelling_of_its_op(op):
    register(op)(lambda value, factor: torch.tensor(factor))
    results = implicit(lambda w: [w * 1, 2 * w, w.mul(3), torch.mul(w, 4)])(Unmade())
    assert results == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("op", "call"),
    [
        (torch.div, lambda w: w / 2),
        ("pow", lambda w: w**2),
        ("getitem", lambda w: w[0]),
        ("T", lambda w: w.T),
        (torch.neg, lambda w: -w),
        (torch.relu, F.relu),
        ("linear", lambda w: F.linear(torch.ones(6), w)),
        (torch.cat, lambda w: torch.cat([w, w])),
        (torch.linalg.norm, torch.linalg.norm),
        (Tensor.zero_, Tensor.zero_),
    ],
)
def test_rules_for_operators_properties_and_functions(op, call):
    register(op)(lambda *args, **kwargs: "direct")
    assert implicit(call)(Unmade()) == "direct"


def test_rules_chain_and_carry_gradients(monkeypatch):
    @register(torch.mul)
    def scale(value: LowRank, factor: float):
        return LowRank(value.left * factor, value.right)

    @register(torch.matmul)
    def product(x: Tensor, value: "LowRank"):
        return x @ value.left @ value.right

    def function(w):
        return torch.ones(3, 4, dtype=torch.float64) @ (w * 3)

    expected = result_and_gradients(function, torch.matmul)
    assert isinstance(implicit(lambda w: w * 2)(LowRank(*factors())), LowRank)
    monkeypatch.setattr(LowRank, "materialize", Unmade.materialize)
    monkeypatch.setattr(LowRank, "shape", (4, 6), raising=False)
    monkeypatch.setattr(LowRank, "dtype", torch.float64, raising=False)
    torch.testing.assert_close(result_and_gradients(implicit(function), LowRank), expected)


def test_which_rule_is_taken():
    @register(torch.add)
    def of_a_number(value: LowRank | Unmade, other: int):
        return "number" if other else NotImplemented

    @register(torch.add)
    def of_anything(value, other):
        return "anything" if other is not value else NotImplemented

    value = LowRank(*factors())
    dense = value.materialize()
    assert [value + 1, value + 0, value + 1.5, dense + value] == ["number", *["anything"] * 3]
    assert_identical(value + value, dense + dense)
    assert_identical(torch.add(value, 1, alpha=2), dense + 2)


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.add_(1),
        lambda w: w.__imul__(2),
        lambda w: w.__setitem__(0, 1),
        lambda w: w.detach().copy_(torch.ones(4, 6)),
        lambda w: F.relu(w, inplace=True),
        lambda w: torch.ones(4, 6, out=w),
        nn.init.normal_,
    ],
)
def test_a_write_is_refused_and_not_lost(write):
    with pytest.raises(RuntimeError, match=r"cannot write to an implicit tensor \(Unmade\)"):
        implicit(write)(Unmade())


def test_values_nest_and_may_be_frozen_dataclasses():
    @dataclass(frozen=True, slots=True)
    class Adapted(ArrayValue):
        base: ArrayNF4
        deltas: list

        def materialize(self):
            return self.base + sum(self.deltas)

    base, left, right = ArrayNF4(torch.randn(4, 6).double()), *factors()
    value = copy.copy(Adapted(base, [LowRank(left, right)]))
    ours = torch.autograd.grad(implicit(Square.apply)(value).sum(), left)
    theirs = torch.autograd.grad((base.materialize() + left @ right).square().sum(), left)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("array", "tolerance"), [(Array8B, 0.005), (ArrayNF4, 0.16)])
def test_the_ready_made_ones(array, tolerance):
    tensor = torch.randn(3, 5, 7).bfloat16()
    value = array(tensor)
    assert (value.shape, value.dtype) == (tensor.shape, tensor.dtype)
    assert_near(implicit(torch.clone)(value), tensor, tolerance + 2**-8)
    assert implicit(lambda w: w.float().tolist())(value) == value.materialize().tolist()


def test_it_trains_in_an_accelerator():
    model = nn.ParameterList([torch.randn(4, 2), torch.randn(2, 6)])
    plain, x = copy.deepcopy(model), torch.randn(5, 4)
    loss = implicit(lambda x, w: (x @ w).square().mean())
    accelerate(model).step(x, lambda model, x: loss(x, LowRank(*model)))
    loss(x, plain[0] @ plain[1]).backward()
    torch.testing.assert_close(list(model), [each - each.grad for each in plain])


def test_mistakes_are_named():
    class Misshapen(Unmade):
        def materialize(self):
            return torch.ones(2)

    class Shapeless(ArrayValue):
        def materialize(self):
            return torch.ones(self.shape)

    class NoTensor(ArrayValue):
        def materialize(self):
            return [1.0]

    with pytest.raises(ValueError, match=r"has the shape \(4, 6\).*gave torch.Size\(\[2\]\)"):
        Misshapen() + 1
    with pytest.raises(AttributeError, match="'Shapeless' has no attribute 'shape'"):
        Shapeless() + 1
    with pytest.raises(TypeError, match="must return a tensor, but gave a list"):
        NoTensor() + 1
    with pytest.raises(TypeError, match="materialize"):
        ArrayValue()
    with pytest.raises(ValueError, match="did you mean 'matmul'"):
        register("matmull")


def test_comparisons_and_conversions_are_the_tensors():
    @dataclass
    class Doubled(ArrayValue):
        half_of_it: Tensor

        def materialize(self):
            return 2 * self.half_of_it

    for zero in (Doubled(torch.zeros(1, 1)), LowRank(torch.zeros(1, 2), torch.ones(2, 1))):
        assert ((zero == 0).tolist(), (zero != zero).tolist()) == ([[True]], [[False]])
        assert (bool(zero), len(zero), float(zero), int(zero)) == (False, 1, 0.0, 0)
        assert zero in {zero}


def test_gradients_reach_a_field_that_is_a_module():
    class Generated(ArrayValue):
        def __init__(self, model):
            self.model = model

        def materialize(self):
            return self.model(torch.eye(3))

    value = Generated(nn.Sequential(nn.Linear(3, 2)))
    weights = list(value.model.parameters())
    ours = torch.autograd.grad(implicit(Square.apply)(value).sum(), weights)
    torch.testing.assert_close(ours, torch.autograd.grad(value.square().sum(), weights))


def test_a_rule_that_expects_the_op_first_is_refused():
    with pytest.raises(TypeError, match="remove `primitive`"):
        register("mul")(lambda primitive, x, y: x)


def test_moves_and_idle_casts_keep_a_value_quantised():
    value = Array8B(torch.randn(2, 32))
    for same in (value.to("cpu"), value.cpu(), value.float(), value.to("cpu", torch.float32)):
        assert same.value is value
    assert value.to("meta").value.codes.is_meta
    assert type(value.to("cpu", copy=True)) is type(value.double()) is Tensor
