"""What a run has back when it goes on, and when a directory is another job's."""

import contextlib
import os
import signal

import pytest
import torch
from runs import Augmented, checkpoint_names, make_trainer, quiet, samples
from support import accelerate, assert_identical, classify, labelled, small_mlp, snapshot
from torch import nn
from torch.utils.data import DataLoader, Subset

import stoker


class Staged(stoker.Trainer):
    """After its first epoch, it thaws a layer, and fixes another's weights and mode."""

    def on_epoch_end(self, metrics):
        if self.epoch != 1:
            return
        self.model[0].requires_grad_(True)
        self.model[1].requires_grad_(False).eval()
        group = {"params": list(self.model[0].named_parameters()), "lr": 3e-3, "betas": (0.5, 0.9)}
        self.optimizer.add_param_group(group)


def staged(run_dir, epochs, lr=1e-2):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 12).requires_grad_(False), nn.BatchNorm1d(12), small_mlp())
    optimizer = torch.optim.AdamW(model[1:].named_parameters(), lr)
    options = {"forward_fn": classify, "config": quiet(), "run_dir": run_dir, "epochs": epochs}
    return Staged(model, optimizer, labelled(3), **options)


@pytest.mark.parametrize("stop", [1, 2])
def test_thawed_layers_fixed_modes_and_added_groups_come_back(stop, tmp_path):
    (whole := staged(None, 4)).fit()
    for epochs in (stop, 3, 4):
        (resumed := staged(tmp_path, epochs)).fit()
    assert_identical(snapshot(resumed.model), snapshot(whole.model))


def test_a_script_that_is_changed_has_its_way(tmp_path):
    staged(tmp_path, 2).fit()
    resumed = staged(tmp_path, 3, lr=2e-2)
    resumed.model[2][3].requires_grad_(False)
    resumed.fit()
    assert [group["lr"] for group in resumed.optimizer.param_groups] == [2e-2, 3e-3]
    assert [layer.weight.requires_grad for layer in (resumed.model[0], resumed.model[2][3])] == [
        1,
        0,
    ]


def test_a_load_that_fails_takes_all_of_that_back(tmp_path):
    staged(tmp_path, 2).fit()
    other = staged(None, 2)
    options = {"config": quiet(), "device": "cpu"}
    trainer = stoker.Trainer(other.model, stoker.Lion(other.model[1:].parameters()), **options)
    with pytest.raises(ValueError, match="of the kind 'adamw'"):
        trainer.load(tmp_path)
    assert len(trainer.optimizer.param_groups) == 1
    assert (other.model[0].weight.requires_grad, other.model[1].training) == (False, True)


@pytest.mark.parametrize(("saving", "loading"), [(True, True), (False, True), (True, False)])
def test_an_accelerator_restores_modes_only_in_training(saving, loading, tmp_path):
    model = small_mlp(0.5).train(saving)
    model[2].eval()
    accelerate(model).save(tmp_path)
    accelerate(model := small_mlp(0.5).train(loading)).load(tmp_path)
    assert [model.training, model[2].training] == [loading, loading and not saving]


def test_moments_of_a_tensor_subclass_come_back_as_they_were(tmp_path):
    from torchao.optim import AdamW8bit

    def run(reloads):
        torch.manual_seed(0)
        for index, batch in enumerate(labelled(4, (8, 64))):
            if index == 0 or (index == 2 and reloads):
                model = nn.Linear(64, 64)
                accelerator = accelerate(model, AdamW8bit(model.parameters()))
                if index:
                    accelerator.load(tmp_path)
            accelerator.step(batch, classify)
            accelerator.save(tmp_path)
        return snapshot(model), type(accelerator.optimizer.state[model.weight]["exp_avg"]).__name__

    with torch.compiler.set_stance("force_eager"):
        (whole, kind), (resumed, resumed_kind) = run(False), run(True)
    assert_identical(resumed, whole)
    assert kind == resumed_kind == "OptimState8bit"


def test_a_file_cannot_name_a_class_that_the_program_lacks():
    from stoker import _state

    with pytest.raises(ValueError, match=r"'this\.s'; import that first"):
        _state.decode({"!subclass": ["this.s", {}, None, [], []]})


def test_an_open_windows_gradients_keep_their_type(tmp_path):
    model = small_mlp().bfloat16()
    for parameter in model.parameters():
        parameter.grad_dtype = torch.float32
    accelerator = accelerate(model, grad_accum_steps=3)
    for inputs, labels in labelled(2):
        accelerator.step((inputs.bfloat16(), labels), classify)
    expected = [parameter.grad.clone() for parameter in model.parameters()]
    accelerator.save(tmp_path)
    accelerator.load(tmp_path)
    assert_identical([parameter.grad for parameter in model.parameters()], expected)


@pytest.mark.parametrize("sampler", ["own generator", "by epoch"])
def test_swas_last_pass_is_the_same_after_a_resume(sampler, tmp_path):
    def script():
        torch.manual_seed(0)
        model, data = nn.Sequential(nn.BatchNorm1d(12), small_mlp()), samples()
        order = {
            "own generator": {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
            "by epoch": {"sampler": torch.utils.data.DistributedSampler(data, 1, 0)},
        }
        loader, swa = DataLoader(data, 8, **order[sampler]), stoker.SWA(model, 1, 1e-3)
        make_trainer(model=model, train_loader=loader, swa=swa, epochs=3, run_dir=tmp_path).fit()
        return snapshot(model)

    assert_identical(script(), script())


def interrupted(calls, error, run_dir=None, **options):
    """Its forward passes of these numbers fail. Returns the weights and the history."""
    torch.manual_seed(0)
    model, seen = nn.Sequential(nn.BatchNorm1d(12), small_mlp(0.3)), []

    def forward(model, batch):
        loss = classify(model, batch)
        seen.extend([None] * model.training)
        if model.training and len(seen) in calls:
            raise error
        return loss

    options |= {
        "model": model,
        "forward_fn": forward,
        "config": quiet(grad_accum_steps=3, num_workers=-1),
    }
    loader = DataLoader(Augmented(38), 4, shuffle=True)
    trainer = make_trainer(train_loader=loader, epochs=2, run_dir=run_dir, **options)
    for _ in calls:
        with pytest.raises(error):
            trainer.fit()
    return trainer.fit(), snapshot(model)


@pytest.mark.parametrize("calls", [[1], [3], [5, 6], [10], [11], [9, 15, 22]], ids=str)
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_fit_after_an_interruption_is_the_unbroken_run(error, calls):
    assert_identical(interrupted(calls, error), interrupted([], error))


def test_fit_after_an_interruption_in_a_window_that_was_loaded(tmp_path):
    def script(run_dir, stops, fails):
        trainer, seen = make_trainer(run_dir=run_dir, config=quiet(grad_accum_steps=4)), []
        trainer.logging = lambda _: seen.append(0) or (len(seen) == stops and trainer.stop())
        step = trainer.train_step
        trainer.train_step = lambda batch: 1 / 0 if len(seen) == fails else step(batch)
        with contextlib.suppress(ZeroDivisionError):
            return trainer.fit(), snapshot(trainer.model)
        del trainer.train_step
        return trainer.fit(), snapshot(trainer.model)

    script(tmp_path, stops=2, fails=None)
    assert checkpoint_names(tmp_path) == ["update-00000000+2"]
    assert_identical(script(tmp_path, None, fails=1), script(None, None, None))


def test_ctrl_c_within_an_update_loses_neither_the_batch_nor_its_loss():
    def script(signalled):
        trainer, steps = make_trainer(), []

        def on_step(*_):
            steps.append(0)
            if signalled and len(steps) == 2:
                os.kill(os.getpid(), signal.SIGINT)

        trainer.optimizer.register_step_post_hook(on_step)
        with pytest.raises(KeyboardInterrupt) if signalled else contextlib.nullcontext():
            trainer.fit()
        return trainer.fit(), snapshot(trainer.model)

    assert_identical(script(True), script(False))


FOLDS = {
    "batches": lambda fold: [samples()[fold : fold + 8]] * 2,
    "tensors": lambda fold: DataLoader(Subset(samples(), range(fold, fold + 16)), 8),
    "any data set": lambda fold: DataLoader(Subset(Augmented(), range(fold, fold + 16)), 8),
}


@pytest.mark.parametrize("epochs", [1, 2])
@pytest.mark.parametrize("kind", FOLDS)
def test_another_fold_is_refused_unless_it_is_loaded_by_hand(kind, epochs, tmp_path):
    make_trainer(train_loader=FOLDS[kind](0), run_dir=tmp_path).fit()
    second = make_trainer(train_loader=FOLDS[kind](9), run_dir=tmp_path, epochs=epochs, seed=1)
    before = snapshot(second.model)
    with pytest.raises(ValueError, match=r"run on other data.*choose another run_dir"):
        second.fit()
    assert_identical(snapshot(second.model), before)
    second.load(tmp_path)
    assert len(second.fit()["train_loss"]) == epochs


@pytest.mark.parametrize(
    "change",
    [
        {"lr": 1e-3},
        {"config": quiet(grad_accum_steps=2)},
        {"train_loader": DataLoader(samples(), 4, shuffle=True)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_complete_run_does_not_answer_for_other_settings(change, tmp_path):
    history = make_trainer(run_dir=tmp_path).fit()
    with pytest.raises(ValueError, match="choose another run_dir"):
        make_trainer(run_dir=tmp_path, **change).fit()
    assert make_trainer(run_dir=tmp_path, seed=1).fit() == history
    assert len(make_trainer(run_dir=tmp_path, epochs=2, **change).fit()["lr"]) == 2


def test_a_script_with_a_loader_for_each_stage_resumes(tmp_path):
    def script(run_dir, second):
        trainer = make_trainer(run_dir=run_dir)
        trainer.run(1, FOLDS["tensors"](0))
        return trainer.run(second, FOLDS["tensors"](9)), snapshot(trainer.model)

    script(tmp_path, 1)
    assert_identical(script(tmp_path, 2), script(None, 2))
