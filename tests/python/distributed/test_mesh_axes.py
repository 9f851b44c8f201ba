import itertools

import pytest
import torch
import torch.nn.functional as F
from jobs import (
    LENGTH,
    WIDTH,
    Model,
    accelerate,
    adamw,
    assert_within,
    data_ranks,
    errors_of,
    loader,
    loss_of,
    on_ranks,
    plain_training,
    sgd,
    size_of,
)
from support import assert_identical
from torch import nn

import stoker
from stoker.distributed import ColumnWise, PartitionSpec, RowWise, llama_rules, shard_sequence

pytestmark = pytest.mark.slow

AXES = ["dp", "fsdp", "ep", "tp", "sp"]
MESHES = [
    *(f"{axis}:2" for axis in AXES),
    *(f"{first}:2,{second}:2" for first, second in itertools.combinations(AXES, 2)),
]


def train(mesh, batches, make_optimizer, build=Model, forward=loss_of, **options):
    """The whole weights, each step's loss and count, each norm, and the report."""
    model = build()
    accelerator = accelerate(model, make_optimizer(model), batches, mesh, **options)
    losses, norms = [], []
    torch.manual_seed(3)
    for batch in (batch for _ in range(2) for batch in accelerator.dataloader):
        losses.append((accelerator.step(batch, forward), accelerator.last_output[1]))
        norms.append(accelerator.grad_norm)
    return accelerator.full_state_dict(), losses, norms, accelerator.report().features["mesh"]


@pytest.mark.parametrize("mesh", MESHES)
def test_each_axis_and_each_pair_trains_as_one_process_does(mesh):
    batches = loader(24, 8 // data_ranks(mesh))
    results = on_ranks(size_of(mesh), lambda _: [train(mesh, batches, way) for way in (sgd, adamw)])
    weights, _, norms = plain_training(loader(24, 8), sgd)
    for by_sgd, _ in results:
        assert_within(by_sgd[0], weights)
        assert by_sgd[2] == pytest.approx(norms, rel=1e-5)
        assert ("12 column-split layers" in by_sgd[3]) == ("tp" in mesh)
    losses, counts = torch.tensor([by_adamw[1] for _, by_adamw in results]).unbind(-1)
    curve = (losses * counts).sum(0) / counts.sum(0)
    assert_within(curve, torch.tensor(plain_training(loader(24, 8), adamw)[1]))


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize(("samples", "window"), [(20, 1), (27, 2), (3, 2)])
@pytest.mark.parametrize("mesh", ["dp:3", "fsdp:3"])
def test_three_ranks_with_sizes_that_do_not_divide(mesh, samples, window, recomputes):
    options = {"grad_accum_steps": window, "gradient_checkpointing": recomputes}
    results = on_ranks(3, lambda _: train(mesh, loader(samples, 2), sgd, **options)[0])
    assert_within(results[0], plain_training(loader(samples, 6 * window), sgd)[0])
    assert_identical(results[1:], results[:1] * 2)


@pytest.mark.parametrize("mesh", ["fsdp:2,tp:2", "fsdp:2,sp:2"])
def test_recomputation_changes_no_bit_under_dropout(mesh):
    def both(_):
        options = [{"gradient_checkpointing": flag} for flag in (False, True)]
        return [train(mesh, loader(8, 2), sgd, lambda: Model(0.2), **each)[0] for each in options]

    results = on_ranks(4, both)
    assert_identical([weights for pair in results for weights in pair], [results[0][0]] * 8)


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "p=bf16,c=bf16"])
@pytest.mark.parametrize("mesh", ["dp:2", "fsdp:2", "tp:2"])
def test_mixed_precision_follows_the_single_process(mesh, dtype):
    def losses(mesh):
        model = Model()
        batches = loader(16, 8 // data_ranks(mesh))
        accelerator = accelerate(model, sgd(model), batches, mesh, dtype=dtype)
        torch.manual_seed(3)
        for batch in accelerator.dataloader:
            accelerator.step(batch, loss_of)
        return accelerator.full_state_dict(), accelerator.updates

    (ours, updates), (expected, alone) = on_ranks(2, lambda _: losses(mesh))[0], losses(None)
    assert updates == alone == 2
    assert_within(ours, expected, 2e-2 if "p=" in dtype else 4e-3)


@pytest.mark.parametrize("mesh", ["dp:2", "fsdp:2", "tp:2", "sp:2", "ep:2"])
@pytest.mark.parametrize("one_scope", [False, True])
def test_a_loop_of_ones_own(mesh, one_scope):
    def work(_):
        model = Model()
        accelerator = accelerate(model, sgd(model), loader(16, 8 // data_ranks(mesh)), mesh)
        torch.manual_seed(3)
        if one_scope:
            with accelerator.scope():
                for batch in accelerator.dataloader:
                    accelerator.backward(*loss_of(model, batch))
                    accelerator.update()
        for batch in [] if one_scope else accelerator.dataloader:
            with accelerator.scope():
                loss, count = loss_of(model, batch)
            accelerator.backward(loss, count)
            accelerator.update()
        return accelerator.full_state_dict()

    assert_within(on_ranks(2, work)[1], plain_training(loader(16, 8), sgd, epochs=1)[0])


def llama(is_tied):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(1)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    sizes = {"vocab_size": 48, "hidden_size": 64, "intermediate_size": 96, "pad_token_id": 47}
    return LlamaForCausalLM(
        LlamaConfig(**sizes, **heads, use_cache=False, tie_word_embeddings=is_tied)
    )


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_ready_rules_split_a_llamas_heads(is_tied):
    def build():
        return llama(is_tied)

    def forward(model, batch):
        return model(batch[0], labels=batch[0]).loss, len(batch[0])

    def work(_):
        return train(
            "fsdp:2,tp:2", loader(8, 2), sgd, build, forward, partition_rules=llama_rules()
        )

    weights, *_, report = on_ranks(4, work)[3]
    assert_within(weights, plain_training(loader(8, 4), sgd, 2, build(), forward)[0])
    assert "10 column-split layers hand their output on split" in report


class Awkward(nn.Module):
    """What lies between its two layers cannot work on a part of their features."""

    def __init__(self, between):
        super().__init__()
        torch.manual_seed(1)
        padding = 30 if between == "norm" else 20  # Split by rows, it must be in the first part.
        self.words, self.gate = nn.Embedding(48, WIDTH, padding_idx=padding), nn.Linear(WIDTH, 1)
        self.up, self.down = nn.Linear(WIDTH, 64), nn.Linear(64, 48)
        self.gain, self.between = nn.Parameter(torch.ones(48)), between

    def forward(self, ids):
        x = self.words(ids)
        hidden = {
            "softmax": lambda y: 9 * y.softmax(-1),
            "norm": lambda y: F.layer_norm(y, [64]),
            "gate": lambda y: y * self.gate(x),
        }[self.between](self.up(x))
        return self.down(hidden) * self.gain


@pytest.mark.parametrize(
    ("between", "words"), [("softmax", ColumnWise), ("norm", RowWise), ("gate", ColumnWise)]
)
def test_layers_that_cannot_be_paired_are_found_out_and_stay_right(between, words):
    def forward(model, batch):
        return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[0].flatten()), 1

    rules = [("up", ColumnWise), ("down", RowWise), ("words", words), ("gain", PartitionSpec("tp"))]
    weights, *_, report = on_ranks(
        2,
        lambda _: train(
            "tp:2", loader(8, 4), sgd, lambda: Awkward(between), forward, partition_rules=rules
        ),
    )[1]
    assert_within(weights, plain_training(loader(8, 4), sgd, 2, Awkward(between), forward)[0])
    assert "every layer's output is gathered, since" in report


@pytest.mark.parametrize("way", ["whole", "padded", "parts", "parts padded"])
def test_attention_over_a_sequence_with_a_mask_or_with_no_change_to_the_script(way):
    def build():
        torch.manual_seed(1)
        return nn.ModuleList([nn.Embedding(48, 16), nn.Linear(16, 48)])

    def forward(model, batch):
        ids = shard_sequence(batch[0]) if "parts" in way else batch[0]
        x = model[0](ids).unflatten(-1, (2, 8)).transpose(1, 2)
        mask = (ids > 5)[:, None, None] if "padded" in way else None
        mixed = F.scaled_dot_product_attention(x, x, x, mask, is_causal=mask is None)
        logits = model[1](mixed.transpose(1, 2).flatten(2))
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten()), ids.numel()

    weights = on_ranks(3, lambda _: train("sp:3", loader(8, 4), sgd, build, forward)[0])[2]
    assert_within(weights, plain_training(loader(8, 4), sgd, 2, build(), forward)[0])


def test_a_part_of_the_sequence_may_be_all_masked():
    def forward(model, batch):
        ids, _, places = shard_sequence(batch)
        losses = F.cross_entropy(model(ids, places).transpose(1, 2), ids, reduction="none")
        mask = (places >= LENGTH // 2).expand_as(losses)
        return (losses * mask).sum() / mask.sum(), int(mask.sum())

    weights = on_ranks(2, lambda _: train("sp:2", loader(8, 4), sgd, Model, forward)[0])[0]
    assert_within(weights, plain_training(loader(8, 4), sgd, 2, Model(), forward)[0])


@pytest.mark.parametrize(("training", "remedy"), [(True, "did not call"), (False, "fast path")])
def test_attention_that_would_stay_within_a_part_is_refused(training, remedy):
    def work(_):
        model = nn.MultiheadAttention(8, 2, batch_first=True).train(training)
        accelerator = accelerate(model, sgd(model), mesh="sp:2")
        with accelerator.scope(), torch.set_grad_enabled(training):
            x = shard_sequence(torch.ones(1, 4, 8))
            accelerator.backward(model(x, x, x)[0].sum())

    assert all(remedy in error for error in errors_of(2, work))


def test_experts_refuse_a_loader_that_would_leave_a_rank_idle():
    errors = errors_of(2, lambda _: train("ep:2", loader(10, 2), sgd))
    assert all("5 batches do not divide among 2 ranks" in error for error in errors)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x, gain):
        context.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(context, gradient):
        x, gain = context.saved_tensors
        return gradient * gain, (gradient * x).sum(0)


@pytest.mark.parametrize("mesh", ["fsdp:2", "tp:2"])
def test_split_weights_in_custom_autograd_functions(mesh):
    def build():
        torch.manual_seed(1)
        model = nn.ModuleDict({"words": nn.Embedding(48, 96), "head": nn.Linear(96, 48)})
        model.gain = nn.Parameter(torch.rand(LENGTH, 96))
        return model

    def forward(model, batch):
        hidden = Scale.apply(model.words(batch[0]), model.gain)
        loss = stoker.linear_cross_entropy(hidden, model.head.weight, batch[0], model.head.bias)
        return loss, len(hidden)

    batches = loader(8, 4 // data_ranks(mesh))
    rules = [("head", ColumnWise)] if mesh == "tp:2" else None
    results = on_ranks(
        2, lambda _: train(mesh, batches, sgd, build, forward, partition_rules=rules)
    )
    assert_within(results[0][0], plain_training(loader(8, 4), sgd, 2, build(), forward)[0])


def test_one_expert_gets_no_token():
    model, (ids, _, places) = Model(), next(iter(loader(24, 24)))
    model(ids, places).sum().backward()
    assert [bool(each.any()) for each in model.experts.experts_up.grad] == [True, True, True, False]


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_on_four_ranks_each_holds_about_a_quarter_and_a_few_blocks_at_a_time(dtype):
    def work(_):
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(32)))
        whole, optimizer = stoker.estimate_model_memory(model), adamw(model)
        ema = stoker.EMA(model)
        accelerator = accelerate(model, optimizer, mesh="fsdp:4", ema=ema, dtype=dtype)
        for _ in range(3):
            before = stoker.pool_stats().live_bytes
            stoker.reset_pool_peak()
            accelerator.step(torch.ones(1, 256), lambda model, x: model(x).sum())
        state = [each for entry in optimizer.state.values() for each in entry.values()]
        held = [*model.state_dict().values(), *state, *ema.state_dict()["averages"].values()]
        return sum(each.nbytes for each in held) / (4 * whole), (
            stoker.pool_stats().peak_bytes - before
        ) / whole

    for share, growth in on_ranks(4, work):
        assert share < 0.26
        # Its gradients; and blocks: two kept, one arriving, two gradients and two sums under way,
        # with a second buffer for each of the three messages.
        assert growth < 0.25 + (2 + 1 + 2 + 2 + 3) / 32


@pytest.mark.parametrize("axis", AXES)
def test_the_bytes_that_are_sent_are_those_that_the_docs_give(axis):
    rows, layers = 6, 8

    def work(_):
        from jobs import Block

        torch.manual_seed(1)
        make = (
            (lambda: stoker.distributed.MixtureOfExperts(WIDTH, 28, 4, 4))
            if axis == "ep"
            else lambda: Block(0)
        )
        model = nn.ModuleDict({"blocks": nn.Sequential(*(make() for _ in range(layers)))})
        weights = {name: each.nbytes for name, each in model.named_parameters()}
        rules = [(r"\.(q|k|v|up)\.", ColumnWise), (r"\.(out|down)\.", RowWise)]
        rules = rules if axis == "tp" else None
        accelerator = accelerate(model, sgd(model), mesh=f"{axis}:2", partition_rules=rules)
        batch = torch.ones(rows, LENGTH, WIDTH, requires_grad=True)
        for _ in range(3):
            before = accelerator.bytes_sent()
            accelerator.step(batch, lambda model, x: model["blocks"](shard_sequence(x)).sum())
        return weights, {
            name: sent - before[name] for name, sent in accelerator.bytes_sent().items()
        }

    weights, sent = on_ranks(2, work)[0]
    others, activation = 1 / 2, rows * LENGTH * WIDTH * 4
    whole, large = sum(weights.values()), sum(size for size in weights.values() if size >= 4096)
    expected = {
        "dp": {"gradients over dp": 2 * others * whole},
        "fsdp": {
            "fsdp": others * large * (3 - 2 / layers),
            "gradients over fsdp": 2 * others * (whole - large),
        },
        "tp": {"tp": 2 * others * 6 * layers * activation},
        "sp": {"sp": others * 4 * layers * activation, "gradients over sp": 2 * others * whole},
        "ep": {
            "ep": others * 4 * layers * 4 * activation,
            "gradients over ep": 2 * others * (whole - large),
        },
    }[axis]
    assert sent == pytest.approx(expected, rel=0.03)
