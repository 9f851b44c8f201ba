import pickle
import random

import pytest
import torch
from jobs import Model, accelerate, errors_of, loader, loss_of, on_ranks, sgd
from support import assert_identical
from torch import nn

import stoker
from stoker.distributed import (
    BATCH,
    ColumnWise,
    PartitionSpec,
    Replicated,
    RowWise,
    auto_partition_spec,
    create_mesh,
    gather,
    match_partition_rules,
    shard,
)


def test_a_mesh_takes_the_remaining_ranks(monkeypatch):
    monkeypatch.setenv("RANK", "6")
    monkeypatch.setenv("WORLD_SIZE", "12")
    assert create_mesh().shape == {"dp": 1, "fsdp": 12, "ep": 1, "tp": 1, "sp": 1}
    mesh = create_mesh(" DP: -1, tp=4 ")
    assert (str(mesh), mesh.index("dp"), mesh.index("tp"), mesh.index("sp")) == (
        "dp:3,tp:4",
        1,
        2,
        0,
    )
    assert stoker.AcceleratorConfig(mesh=mesh).mesh == "dp:3,tp:4"
    for text, message in {
        "dp:5": "does not match the job's 12",
        "dp:-1,tp:5": "does not match",
        "dp:-1,tp:-1": "a single -1",
        "dp:0": "1 or more",
        "dp:2,dp:6": "twice",
        "dq:12": "did you mean 'dp'",
        "dp": "written as",
        "dp:two": "written as",
        "dp:9999999999999,tp:9999999999999": "does not match",
    }.items():
        with pytest.raises(ValueError, match=message):
            create_mesh(text)


def test_the_first_rule_that_matches_wins():
    rules = [
        (r"blocks\.0\.q", RowWise),
        (r"\.q\.", ColumnWise),
        ("words", PartitionSpec(("tp", "fsdp"))),
    ]
    specs = match_partition_rules(rules, Model())
    assert (specs["blocks.0.q.weight"], specs["blocks.1.q.weight"]) == (RowWise, ColumnWise)
    assert (specs["blocks.0.q.bias"], specs["blocks.1.q.bias"]) == (PartitionSpec(None), ("tp",))
    assert (specs["words.weight"], specs["places.weight"]) == ((("tp", "fsdp"),), Replicated)
    config = stoker.AcceleratorConfig(partition_rules=rules)
    assert stoker.AcceleratorConfig.from_json(config.to_json()) == config
    assert pickle.loads(pickle.dumps(rules)) == rules
    with pytest.raises(ValueError, match="twice"):
        PartitionSpec("tp", "tp")
    with pytest.raises(ValueError, match="not a regular expression"):
        match_partition_rules([("(", RowWise)], Model())


def test_shard_and_gather_undo_each_other_on_any_tree():
    def work(_):
        chance, mesh = random.Random(0), create_mesh("tp:2,dp:2")
        for _ in range(20):
            tree = {
                "a": [torch.randn(chance.randint(1, 7), 4), "text"],
                "b": torch.arange(12).view(2, 6),
            }
            specs = {
                "a": chance.choice([PartitionSpec(BATCH), PartitionSpec("dp", "tp"), None]),
                "b": chance.choice(
                    [PartitionSpec(None, ("tp", "dp")), ColumnWise, PartitionSpec("tp", "dp")]
                ),
            }
            back = gather(shard(tree, specs, mesh), specs, mesh)
            assert back["a"].pop() == tree["a"].pop()
            assert_identical(back, tree)
        automatic = auto_partition_spec(
            [torch.empty(2, 999), torch.empty(9), torch.empty(8, 999)], "fsdp:4"
        )
        return shard(torch.arange(8), PartitionSpec(("tp", "dp")), mesh).tolist(), automatic

    expected = [PartitionSpec(None, "fsdp"), Replicated, PartitionSpec("fsdp")]
    assert on_ranks(4, work) == [([2 * rank, 2 * rank + 1], expected) for rank in range(4)]


def start(mesh=None, model=None, optimizer=sgd, **options):
    model = model or Model()
    return accelerate(model, optimizer(model), loader(5, 2), mesh, **options)


def run_out_under_ep(_):
    accelerator = start("ep:2")
    for batch in accelerator.dataloader:
        accelerator.step(batch, loss_of)


def own_backward(_):
    accelerator = start("fsdp:2")
    with accelerator.scope():
        loss, _ = loss_of(accelerator.model, next(iter(loader(2, 2))))
    loss.backward()


def split_quantized(format, bias):
    model = nn.Sequential(nn.Linear(64, 64, bias).requires_grad_(False), nn.Linear(64, 64))
    stoker.quant.quantize_frozen(model, format)
    start("tp:2", model, partition_rules=[("0", ColumnWise), ("1", RowWise)])


REFUSALS = {
    "'0.weight' over 'tp', but that weight is quantised": lambda _: split_quantized("nf4", True),
    "quantised; leave its layer out of the rules": lambda _: split_quantized("q8_0", False),
    "'dp:3' does not match the job's 2": lambda _: start("dp:3"),
    "cannot divide 'weight', of shape [3, 3]": lambda _: start(
        "tp:2", nn.Linear(3, 3), partition_rules=[("w", RowWise)]
    ),
    "rank 0 has 'weight' of shape [3, 2] in Float, trainable where rank 1 has "
    "'weight' of shape [3, 3]": (lambda rank: start(model=nn.Linear(2 + rank, 3))),
    "rank 0 has grad_accum_steps=1 where rank 1": lambda rank: start(grad_accum_steps=1 + rank),
    "no partition rule splits": lambda _: start("tp:2", partition_rules=None),
    "'nothing' matches no parameter": lambda _: start(
        "tp:2", partition_rules=[("nothing", RowWise)]
    ),
    "no MixtureOfExperts": lambda _: start("ep:2", nn.Linear(3, 3)),
    "Muon needs each whole matrix": lambda _: start(
        "fsdp:2", optimizer=lambda m: stoker.Muon(m.parameters())
    ),
    "8-bit state": lambda _: start(
        "fsdp:2", nn.Linear(200, 200), lambda m: stoker.FusedAdamW(m.parameters(), state_bits=8)
    ),
    "memory_budget cannot plan for the mesh": lambda _: start("fsdp:2", memory_budget="1GiB"),
    "is a shard that an earlier": lambda _: start("fsdp:2", start("fsdp:2").model),
    "were given different batches": lambda rank: start("sp:2").step(
        next(iter(loader(2 + rank, 3))), loss_of
    ),
    "under 'ep' every rank needs a batch": run_out_under_ep,
    "must go to the Accelerator's backward": own_backward,
    "rank 0 is at flush(), or the end of a pass over the loader, and rank 1 at full_state_dict()": (
        lambda rank: getattr(start("fsdp:2"), ["flush", "full_state_dict"][rank])()
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_work_is_refused_on_every_rank(message):
    for error in errors_of(2, REFUSALS[message]):
        assert message in error


def test_one_process_takes_the_same_calls():
    accelerator = start("dp:1", partition_rules=[("words", ColumnWise)])
    assert (accelerator.is_main_process, accelerator.world_size, accelerator.bytes_sent()) == (
        True,
        1,
        {},
    )
    assert_identical(accelerator.full_state_dict(), accelerator.model.state_dict())
    assert_identical(accelerator.gather_for_metrics([torch.tensor(2)]), [torch.tensor([2])])
    assert "partition_rules are not used" in accelerator.report()
    with pytest.raises(ValueError, match="RANK is not set"):
        start(distributed=True)
