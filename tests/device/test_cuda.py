"""What needs the real thing: Triton, CUDA graphs, CUPTI and NCCL. The stand-in does not run it."""

import json
import os
import subprocess
import sys

import pytest
import torch
from budgets import tall, texts
from devices import accelerate, assert_close, on_cpu
from support import Weights, classify, labelled, small_mlp
from torch import optim

import stoker

# Inductor has advice to give.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


def test_cuda_graphs_with_four_micro_gradients():
    model, losses = Weights(torch.zeros(3)), []
    optimizer = optim.SGD(model.parameters(), lr=1.0)
    options = {"compile_mode": "reduce-overhead", "grad_accum_steps": 4, "max_grad_norm": 0}
    accelerator = accelerate(model, optimizer, compile="auto", **options)
    for gradient in [1.0, 2.0, 3.0, 4.0] * 3:
        batch = torch.full((3,), gradient)
        losses.append(accelerator.step(batch, lambda model, x: (model.values[0] * x).sum()))
    assert accelerator.report().features["compile"].endswith("graphs compiled: 1")
    assert model.values[0].tolist() == [-7.5] * 3
    assert [loss.item() for loss in losses[3:6]] == [0.0, -7.5, -15.0]


@pytest.mark.parametrize("recomputes", [False, True])
def test_compiled_steps_of_changing_shape_equal_eager_ones(recomputes):
    batches = [texts(1, rows, 16)[0] for rows in (4, 4, 6, 3, 4, 6)]
    models = [tall(depth=2, dropout=0.0) for _ in range(2)]
    for model, compiles in zip(models, (True, False), strict=True):
        accelerator = accelerate(
            model,
            optim.SGD(model.parameters(), lr=0.05),
            compile=compiles,
            compile_mode="reduce-overhead",
            gradient_checkpointing=recomputes,
            grad_accum_steps=2,
        )
        for batch in batches:
            accelerator.step(batch, classify)
        assert "eagerly" not in accelerator.report().features["compile"]
    assert_close(on_cpu(models[0]), on_cpu(models[1]))


def test_a_trace_has_stokers_kernels_on_the_gpu(tmp_path):
    model = small_mlp()
    accelerator = accelerate(model, optim.AdamW(model.parameters()))
    with stoker.profile_training(2, tmp_path / "trace.json", warmup_steps=1) as trace:
        for batch in labelled(3):
            accelerator.step(batch, classify)
            trace.step()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    kernels = [event["name"] for event in events if event.get("cat") == "kernel"]
    assert sum("Update<stoker::rules::AdamW>" in name for name in kernels) == 2


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each rank")
@pytest.mark.parametrize("mesh", ["dp:2", "fsdp:2"])
def test_two_ranks_over_nccl_equal_one(mesh, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [*launch, __file__, mesh, tmp_path / "weights.pt"]
    subprocess.run(command, env=environment, check=True, timeout=300)
    assert_close(torch.load(tmp_path / "weights.pt"), trained(grad_accum_steps=2).full_state_dict())


def trained(**options):
    model = tall(depth=2, dropout=0.0)
    accelerator = accelerate(model, optim.SGD(model.parameters(), 0.05), loader=texts(), **options)
    for batch in accelerator.dataloader:
        accelerator.step(batch, classify)
    return accelerator


if __name__ == "__main__":
    rank = trained(mesh=sys.argv[1])
    weights = rank.full_state_dict()
    if rank.is_main_process:
        torch.save(weights, sys.argv[2])
