"""Trainers and checkpoints on several ranks."""

import json
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from jobs import (
    ENVIRONMENT,
    Model,
    accelerate,
    adamw,
    assert_within,
    data_ranks,
    errors_of,
    free_port,
    loader,
    loss_of,
    make_trainer,
    on_ranks,
    size_of,
)
from safetensors.torch import load_file
from support import assert_identical, run_python

import stoker
from stoker.addons import StateManagerAddon

pytestmark = pytest.mark.slow


def ending(trainer):
    history = trainer.fit()
    return history, trainer.accelerator.full_state_dict(), trainer.updates


def assert_near(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=3e-5)


@pytest.mark.parametrize("mesh", ["dp:3", "fsdp:3", "fsdp:2,tp:2", "sp:2"])
def test_a_trainer_gives_one_processs_history_weights_and_files(mesh, tmp_path):
    def work(mesh, folder):
        options = {"checkpoint_path": folder / "best.pt", "val_every": 2, "samples": 20}
        trainer = make_trainer(folder / "run", mesh, dropout=0, **options)
        result = ending(trainer)
        trainer.load_best()
        return result, trainer.accelerator.full_state_dict(), torch.load(folder / "best.pt")

    expected = work(None, tmp_path / "one")
    for result in on_ranks(size_of(mesh), lambda _: work(mesh, tmp_path / "many")):
        assert_near(result, expected)
    logs = [
        (tmp_path / name / "run/metrics.jsonl").read_text().splitlines() for name in ("one", "many")
    ]
    assert_near(*([json.loads(line).get("loss", 0.0) for line in log] for log in logs))
    assert len(logs[1]) == 6


@pytest.mark.parametrize("mesh", ["dp:2", "fsdp:3", "ep:2,tp:2"])
def test_sigterm_to_one_rank_saves_on_all_and_the_run_goes_on_bit_for_bit(mesh, tmp_path):
    def stopped(rank):
        trainer, calls = make_trainer(tmp_path, mesh, samples=24), []
        trainer.val_loader = loader(12, 3)

        def logging(_):
            calls.append(None)
            if rank == 1 and len(calls) == 5:
                os.kill(os.getpid(), signal.SIGTERM)

        trainer.logging = logging
        with pytest.raises(stoker.Terminated):
            trainer.fit()
        return trainer.updates

    def finish(run_dir):
        trainer = make_trainer(run_dir, mesh, samples=24)
        trainer.val_loader = loader(12, 3)
        return ending(trainer)[1:]

    size = size_of(mesh)
    assert on_ranks(size, stopped) == [3] * size
    assert_identical(
        on_ranks(size, lambda _: finish(tmp_path)), on_ranks(size, lambda _: finish(None))
    )


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("fsdp:2,tp:2", "dp:1"),
        ("fsdp:2,tp:2", "fsdp:3"),
        ("dp:1", "tp:2,ep:2"),
        ("dp:2", "fsdp:2"),
        ("ep:2", "sp:2"),
    ],
)
def test_a_checkpoint_loads_on_any_other_mesh_in_mid_epoch(before, after, tmp_path):
    def train(mesh, updates, run_dir):
        rows = 12 // data_ranks(mesh)
        trainer = make_trainer(run_dir, mesh, dropout=0, max_updates=updates, epochs=None)
        trainer.train_loader, trainer.val_loader = loader(72, rows), None
        return ending(trainer)[1:]

    on_ranks(size_of(before), lambda _: train(before, 2, tmp_path))
    resumed = on_ranks(size_of(after), lambda _: train(after, 5, tmp_path))[-1]
    assert_near(resumed, train(None, 5, None))


def sharded_save(folder, mesh="fsdp:2", steps=1):
    model = Model()
    accelerator = accelerate(model, adamw(model), mesh=mesh, ema=stoker.EMA(model, 0.5))
    for _ in range(steps):
        accelerator.step(next(iter(loader(2, 2, shuffle=False))), loss_of)
        accelerator.save(folder)
    return accelerator


def test_each_rank_writes_its_shards_and_the_bare_model_takes_them(tmp_path):
    weights = on_ranks(4, lambda _: sharded_save(tmp_path, "dp:2,fsdp:2", 2).full_state_dict())[0]
    assert [path.name for path in tmp_path.glob("shards*")] == ["shards-b"]
    sizes = [sum(f.stat().st_size for f in tmp_path.glob(f"*/rank-{r}/model*")) for r in range(4)]
    whole = stoker.estimate_model_memory(model := Model())
    assert sizes == [pytest.approx(whole / 2, rel=0.1)] * 2 + [0, 0]
    stoker.load_weights(model, tmp_path)
    assert_identical(model.state_dict(), weights)
    stoker.export_weights(tmp_path, tmp_path / "ema.pt", ema=True)
    model.load_state_dict(torch.load(tmp_path / "ema.pt"))


@pytest.mark.parametrize(("mesh", "budget"), [("fsdp:2", None), ("dp:2", "450KiB")])
def test_tied_weights_stay_one_tensor_and_are_stored_once(mesh, budget, tmp_path):
    def work(_):
        model = Model()
        accelerator = accelerate(model, adamw(model), mesh=mesh, memory_budget=budget)
        accelerator.step(next(iter(loader(2, 2))), loss_of)
        accelerator.save(tmp_path)
        accelerator.load(tmp_path)
        assert not budget or accelerator.plan.offload_weights
        return model.head.weight is model.words.weight

    assert on_ranks(2, work) == [True, True]
    files = tmp_path.glob("**/model*.safetensors")
    stored = sum(each.nbytes for file in files for each in load_file(file).values())
    assert stored == stoker.estimate_model_memory(Model())


def test_the_state_manager_writes_a_whole_optimizer_once_and_refuses_a_split_one(tmp_path):
    def work(mesh, _rank):
        managed = stoker.Trainer.add_on(stoker.StateManagerAddon)
        trainer = make_trainer(mesh=mesh, trainer=managed, save_path=tmp_path, epochs=1)
        trainer.fit()
        return trainer.save_optimizer()

    adamw(Model()).load_state_dict(torch.load(on_ranks(2, partial(work, "dp:2"))[1]))
    assert all("split over ranks" in error for error in errors_of(2, partial(work, "fsdp:2")))


@pytest.mark.parametrize("fault", ["flipped", "missing"])
def test_a_damaged_shard_is_refused_by_name(fault, tmp_path):
    on_ranks(2, lambda _: bool(sharded_save(tmp_path)))
    file = tmp_path / "shards-a/rank-1/model.safetensors"
    if fault == "missing":
        shutil.rmtree(file.parent)
    else:
        file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    with pytest.raises(ValueError, match=r"is damaged.*rank.1"):
        stoker.load_weights(Model(), tmp_path)


@pytest.mark.parametrize("source", ["earlier/shards-a/rank-1", "later/shards-a/rank-0"])
def test_whole_shards_of_another_save_or_rank_are_refused(source, tmp_path):
    def work(_):
        accelerator = sharded_save(tmp_path / "earlier")
        accelerator.step(next(iter(loader(2, 2))), loss_of)
        accelerator.save(tmp_path / "later")

    on_ranks(2, work)
    shutil.copytree(tmp_path / source, tmp_path / "later/shards-a/rank-1", dirs_exist_ok=True)
    with pytest.raises(ValueError, match=r"is damaged.*rank 1 are from another save"):
        stoker.load_weights(Model(), tmp_path / "later")


def test_a_save_that_fails_on_one_rank_fails_on_all_and_leaves_the_last(tmp_path):
    def work(rank):
        import resource

        accelerator = sharded_save(tmp_path)
        saved = accelerator.full_state_dict()
        accelerator.step(next(iter(loader(2, 2))), loss_of)
        if rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, -1))
        with pytest.raises((OSError, ValueError), match="File too large"):
            accelerator.save(tmp_path)
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        accelerator.load(tmp_path)
        assert_identical(accelerator.full_state_dict(), saved)
        accelerator.load_state_dict(accelerator.state_dict())
        return accelerator.updates

    assert on_ranks(2, work) == [1, 1]


def test_a_directory_that_the_ranks_do_not_share_is_refused(tmp_path):
    def work(rank):
        (tmp_path / str(rank)).mkdir()
        os.chdir(tmp_path / str(rank))
        sharded_save("saved")

    assert all("that all machines share" in error for error in errors_of(2, work))


def test_several_ranks_do_not_save_within_a_window(tmp_path):
    def work(rank):
        model = Model()
        accelerator = accelerate(model, adamw(model), grad_accum_steps=2)
        for batch in loader(2 * rank, 2, shuffle=False):
            accelerator.step(batch, loss_of)
        accelerator.save(tmp_path)

    assert all("call flush() first" in error for error in errors_of(2, work))


def test_a_stop_on_one_rank_and_early_stopping_end_the_run_on_all(tmp_path):
    def work(rank):
        asked = make_trainer(mesh="dp:2", epochs=50)
        asked.logging = lambda _: asked.stop() if rank == 1 else None
        asked.fit()
        patient = make_trainer(
            mesh="fsdp:2",
            epochs=50,
            early_stopping_patience=1,
            min_delta=9,
            trainer=stoker.Trainer.add_on(StateManagerAddon),
            save_path=tmp_path,
        )
        patient.fit()
        patient.load_state()
        return asked.updates, patient.updates

    assert on_ranks(2, work) == [(1, 2)] * 2
    Model().load_state_dict(torch.load(tmp_path / "model.ckpt"))


def test_swa_averages_shards():
    def work(mesh):
        model = Model()
        trainer = stoker.Trainer(
            model,
            adamw(model),
            loader(8, 2 if mesh else 4),
            forward_fn=loss_of,
            swa=stoker.SWA(model, 1, 1e-3),
            epochs=3,
            config=stoker.AcceleratorConfig(mesh=mesh, dtype="fp32", verbose=False),
        )
        return ending(trainer)[1]

    assert_within(on_ranks(2, lambda _: work("fsdp:2"))[1], work(None), 3e-5)


def test_the_add_on_starts_a_process_for_each_device_and_brings_the_weights_back(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""
from jobs import *
from stoker.addons import MultiGPUAddon

if __name__ == "__main__":
    class Mine(stoker.Trainer.add_on(MultiGPUAddon)):
        def run_batch(self, batch, note):
            assert (note, self.accelerator.world_size, len(batch[0])) == (7, 2, 4)
            return super().run_batch(batch)

    model = Model()
    trainer = Mine(model, sgd(model), forward_fn=lambda m, b: loss_of(m, b),
                   config=config("fsdp:2"),
                   device=["cpu", "cpu"], init_method="tcp://127.0.0.1:{free_port()}")
    for _ in range(2):
        history = trainer.run(1, loader(16, 4, shuffle=False), note=7)
    weights, losses, _ = plain_training(loader(16, 8, shuffle=False), sgd)
    assert_within(model.state_dict(), weights)
    assert len(history["train_loss"]) == 2 and trainer.updates == 4
""")
    result = run_python(
        f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')", **ENVIRONMENT
    )
    assert result.returncode == 0, result.stderr


def test_a_sharded_checkpoint_of_version_2():
    """Rows 0 to 1023 of a weight, from a mesh of "fsdp:2"."""
    model = torch.nn.Embedding(1024, 1)
    stoker.load_weights(model, Path(__file__).parents[2] / "fixtures/sharded_v2")
    assert model.weight.flatten().tolist() == list(range(1024))
