"""oneDNN keeps memory for each shape that it meets, so no bf16 matmul of a step may reach it."""

import pytest
import torch
import torch.nn.functional as F
from support import accelerate, assert_near, routed
from torch import nn

import stoker


def test_a_transformers_steps_leave_nothing_to_torch(tile):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(50, 64), nn.Linear(64, 50)
            self.layer = nn.TransformerEncoderLayer(64, 2, 96, activation="gelu", batch_first=True)
            self.mix = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.RMSNorm(64), nn.SiLU())

        def forward(self, tokens):
            x = self.mix(self.layer(self.table(tokens)))
            return F.cross_entropy(
                self.head((x @ x.mT).softmax(-1) @ x).flatten(0, 1), tokens.view(-1)
            )

    accelerator = accelerate(Model(), dtype="bf16")
    for length in (9, 70, 33):
        accelerator.step(torch.randint(50, (2, length)), lambda model, tokens: model(tokens))
    ops = accelerator.report().ops
    assert {op: use for op, use in ops.items() if use.declined} == {}
    assert ops.keys() >= {
        *("linear", "bmm", "scaled_dot_product_attention", "_softmax", "_softmax_backward_data"),
        *("native_layer_norm", "native_layer_norm_backward", "rms_norm"),
    }


def into_new(op):
    return lambda *operands: op(*operands, out=operands[0].new_empty(0))


def into_a_view(a, b):
    whole = a.new_zeros(len(b[0]), len(a) + 3)
    torch.mm(a, b, out=whole[:, 3:].t())
    return whole


def in_place(name):
    def call(addend, *factors):
        target = addend.clone()
        assert getattr(target, name)(*factors, beta=0.5, alpha=2) is target
        return target

    return call


MATRICES, BATCHES = [(37, 70), (70, 29)], [(3, 37, 70), (3, 70, 29)]
FORMS = {
    "mm out": (into_new(torch.mm), MATRICES, "mm"),
    "mm into a view": (into_a_view, MATRICES, "mm"),
    "bmm out": (into_new(torch.bmm), BATCHES, "bmm"),
    "addmm out": (into_new(torch.addmm), [(29,), *MATRICES], "addmm"),
    "addmm_": (in_place("addmm_"), [(37, 29), *MATRICES], "addmm"),
    "baddbmm out": (into_new(torch.baddbmm), [(37, 1), *BATCHES], "baddbmm"),
    "baddbmm_": (in_place("baddbmm_"), [(3, 37, 29), *BATCHES], "baddbmm"),
    "addbmm": (torch.addbmm, [(29,), *BATCHES], "addmm"),
    "addbmm out": (into_new(torch.addbmm), [(29,), *BATCHES], "addmm"),
    "addbmm_": (in_place("addbmm_"), [(37, 29), *BATCHES], "addmm"),
    "matmul with a vector": (torch.matmul, [(3, 37, 70), (70,)], "addmm"),
    "addmv": (torch.addmv, [(), (37, 70), (70,)], "addmm"),
    "addmv out": (into_new(torch.addmv), [(37,), (37, 70), (70,)], "addmm"),
    "addmv_": (in_place("addmv_"), [(37,), (37, 70), (70,)], "addmm"),
    "dot": (torch.dot, [(5000,), (5000,)]),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_rarer_forms_of_a_matmul(name, tile):
    function, shapes, *taken = FORMS[name]
    operands = [torch.randn(shape).bfloat16() for shape in shapes]
    with routed(*taken):
        ours = function(*operands)
    assert_near(ours, function(*(x.double() for x in operands)), 0.51 * 2**-7)
    expected = function(*operands)
    assert (ours.dtype, ours.stride()) == (expected.dtype, expected.stride())


def test_wrong_arguments_are_refused_and_empty_ones_are_taken(tile):
    a = torch.ones(4, 4, dtype=torch.bfloat16)
    with routed():
        for wrong in [
            lambda: torch.mm(a, a, out=torch.empty(4, 4)),
            lambda: torch.mm(a, a[:3], out=a.clone()),
            lambda: a[:1].clone().addmm_(a, a),
            lambda: a.mv(a[0, :3]),
            lambda: torch.addmv(a[:1], a, a[0]),
            lambda: torch.addbmm(a, a[None], a.expand(2, 4, 4)),
            lambda: a[0].dot(a),
        ]:
            with pytest.raises(RuntimeError):
                wrong()
        assert a[:, :0].mv(a[0, :0]).tolist() == [0] * 4
        assert a[:0].mv(a[0]).shape == (0,)
        assert torch.mm(a[:0], a, out=a.new_empty(0, 4)).shape == (0, 4)


def test_a_mixture_of_experts(tile):
    x, weights = torch.randn(48, 32).bfloat16(), torch.randn(2, 32, 16).bfloat16()
    with routed("mm"):
        ours = torch._grouped_mm(x, weights, torch.tensor([13, 48], dtype=torch.int32))
    parts = [x[:13].double() @ weights[0].double(), x[13:].double() @ weights[1].double()]
    assert_near(ours, torch.cat(parts), 0.51 * 2**-7)


def test_muon_multiplies_with_stokers_kernel(tile):
    weight = nn.Parameter(torch.randn(40, 70))
    weight.grad = torch.randn(40, 70)
    optimizer = stoker.Muon([weight], ns_steps=2)
    optimizer.step()  # A kernel's first use checks it on a tiny input.
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert sum(event.name.endswith("Gemm") for event in profile.events()) == 2 * 3
