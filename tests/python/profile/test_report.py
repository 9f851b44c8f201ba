"""What report() says of time and work. Times are only held to sleeps, which never end early."""

import threading
import time

import pytest
import torch
import torch.nn.functional as F
from support import accelerate, assert_identical
from torch import nn
from torch.utils.data import IterableDataset

import stoker

PAUSE = 0.02
STEPS_TO_A_SAMPLE = 3


def pause(*_):
    time.sleep(PAUSE)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 33), nn.Softplus(), nn.Dropout(0.1), nn.Linear(33, 1))


def loss_of(model, batch):
    return model(batch).square().mean()


def trained(steps=STEPS_TO_A_SAMPLE, forward=loss_of, **options):
    accelerator = accelerate(mlp(), max_grad_norm=1, **options)
    for batch in torch.randn(steps, 16, 12):
        accelerator.step(batch, forward)
    return accelerator


class SlowBatches(IterableDataset):
    def __iter__(self):
        for batch in torch.randn(3, 16, 12):
            pause()
            yield batch


def test_each_moment_goes_to_one_phase():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    model.register_forward_hook(pause)
    model[0].weight.register_hook(pause)
    optimizer.register_step_pre_hook(pause)
    accelerator = accelerate(model, optimizer, loader=SlowBatches(), turbo_dataloader=False)
    start = time.perf_counter()
    for batch in accelerator.dataloader:
        accelerator.step(batch, loss_of)
        pause()
    accelerator.evaluate(batch, loss_of)
    elapsed = time.perf_counter() - start

    report = accelerator.report()
    pauses = {"warm_up": 2, "wait_for_data": 3, "forward": 2, "backward": 2, "update": 3}
    for phase, count in (pauses | {"evaluate": 1, "other": 3}).items():
        assert report.phases[phase] >= count * PAUSE, phase
        assert f"\n  {phase} " in report
    assert sum(report.phases.values()) <= elapsed
    assert (report.steps, report.phases["reduce"], report.phases["save"]) == (3, 0, 0)
    assert accelerator.report().phases == report.phases, "idle time at the end is not counted"


def test_a_scope_is_a_forward_pass_only_if_a_backward_pass_follows():
    accelerator = trained(1)
    with accelerator.scope(), torch.no_grad():
        loss_of(accelerator.model, torch.ones(4, 12))
    before = accelerator.report().phases
    assert before["evaluate"] > before["forward"] == 0
    with accelerator.scope():
        loss = loss_of(accelerator.model, torch.ones(4, 12))
    accelerator.backward(loss)
    after = accelerator.report().phases
    assert after["forward"] > before["forward"]
    assert after["evaluate"] == before["evaluate"]


def test_saves_are_timed(tmp_path):
    accelerator = trained(1)
    accelerator.save(tmp_path / "saved")
    assert accelerator.report().phases["save"] > 0

    model, batches = mlp(), list(torch.randn(2, 16, 12))
    optimizer = torch.optim.SGD(model.parameters())
    config = stoker.AcceleratorConfig(verbose=False)
    options = {"forward_fn": loss_of, "config": config, "run_dir": tmp_path / "run"}
    trainer = stoker.Trainer(model, optimizer, batches, batches, max_updates=2, **options)
    trainer.fit()
    assert all(trainer.report().phases[phase] > 0 for phase in ["save", "evaluate"])


def test_ops_that_went_to_torch_are_listed_by_time_with_their_reasons():
    report = trained().report()
    ops = report.torch_ops
    assert (ops["softplus"].calls, ops["softplus"].reason) == (1, "")
    assert ops["softplus_backward"].calls == 1
    assert not {"dropout", "linear"} & ops.keys()
    seconds = [op.seconds for op in ops.values()]
    assert seconds == sorted(seconds, reverse=True)
    assert 0 < report.kernel_seconds < report.step_seconds - sum(seconds)
    assert f"went to torch\n  {next(iter(ops))} " in report


def test_what_torch_does_for_a_declined_op_is_listed_under_it():
    def forward(model, batch):
        return F.cross_entropy(model(batch).T, torch.full((1, 16), 1 / 16))

    ops = trained(forward=forward).report().torch_ops
    assert ops["cross_entropy_loss"][1:] == (1, "the targets are not class indices")
    assert "log_softmax" not in ops


def test_without_kernels_all_ops_are_torchs():
    report = trained(kernels=False).report()
    assert report.torch_ops["dropout"].calls == 1
    assert report.torch_ops["linear"].calls == 2


def test_a_loop_of_ones_own_is_sampled_without_its_evaluations():
    accelerator = accelerate(mlp(), max_grad_norm=1)
    for batch in torch.randn(STEPS_TO_A_SAMPLE, 16, 12):
        with accelerator.scope(), torch.no_grad():
            accelerator.model(batch).erf()
        with accelerator.scope():
            loss = loss_of(accelerator.model, batch)
        accelerator.backward(loss)
        accelerator.update()
    ops = accelerator.report().torch_ops
    assert ops["softplus"].calls == ops["softplus_backward"].calls == 1
    assert "erf" not in ops


def test_few_steps_are_sampled():
    assert trained(STEPS_TO_A_SAMPLE - 1).report().torch_ops == {}
    report = trained(110).report()
    assert "from 2 sampled" in report
    assert report.torch_ops["softplus"].calls == 1


def test_sampling_waits_for_the_profiler_and_changes_no_result():
    with torch.profiler.profile(acc_events=True) as profiler:
        watched = trained(5)
    assert watched.report().torch_ops == {}
    assert sum(event.name == "aten::softplus" for event in profiler.events()) == 5
    for ours, theirs in zip(trained(5).model.parameters(), watched.model.parameters(), strict=True):
        assert_identical(ours, theirs)
    for batch in torch.randn(2, 16, 12):
        watched.step(batch, loss_of)
    assert "softplus" in watched.report().torch_ops


def test_a_sample_survives_an_error_and_leaves_out_other_threads():
    def forward(model, batch):
        thread = threading.Thread(target=batch.erf)
        thread.start()
        thread.join()
        return loss_of(model, batch)

    accelerator = trained(STEPS_TO_A_SAMPLE - 1)
    with pytest.raises(RuntimeError):
        accelerator.step(torch.ones(16, 11), forward)
    accelerator.step(torch.ones(16, 12), forward)
    ops = accelerator.report().torch_ops
    assert ops["softplus"].calls == 1
    assert "erf" not in ops


def test_an_accelerator_counts_only_its_own_work():
    first = trained()
    work = first.report().work
    assert trained().report().work == work
    first.flush()
    assert first.report().work == work
    assert list(work)[1:] == ["zero_rows", "ignored_logits", "unstored_logits", "embedding_rows"]
