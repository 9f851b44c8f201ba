"""A frozen base is written once, is never stale, and is not swapped for another unnoticed."""

import json
import os
import shutil

import pytest
import torch
from jobs import accelerate as accelerate_on_mesh
from jobs import on_ranks
from runs import checkpoint_names, flip_byte, make_trainer
from safetensors.torch import load_file
from support import accelerate, assert_identical, classify, labelled, snapshot
from torch import nn

import stoker

BASE_BYTES = 4 * 400 * (13 + 401)


def adapted(seed=0):
    torch.manual_seed(seed)
    base = nn.Sequential(nn.Linear(12, 400), nn.BatchNorm1d(400), nn.Tanh(), nn.Linear(400, 400))
    return nn.Sequential(base.requires_grad_(False), nn.Linear(400, 5))


def bytes_in(folder):
    return sum({f.stat().st_ino: f.stat().st_size for f in folder.rglob("*.safetensors")}.values())


def weights_in(checkpoint, model=None):
    stoker.load_weights(model := model or adapted(seed=9), checkpoint)
    return snapshot(model)


def trained(accelerator):
    accelerator.step(labelled(1)[0], classify)
    return accelerator


def test_a_run_writes_its_base_once_across_resumes_and_each_checkpoint_is_whole(tmp_path):
    def run(epochs, run_dir):
        trainer = make_trainer(
            model=adapted(), averaged=True, epochs=epochs, run_dir=run_dir, keep_last=9
        )
        trainer.fit()
        return trainer

    unbroken = run(4, None)
    run(2, tmp_path / "run")
    resumed = run(4, tmp_path / "run")
    assert_identical(snapshot(resumed.model), snapshot(unbroken.model))
    assert_identical(resumed.ema.state_dict(), unbroken.ema.state_dict())
    assert len(checkpoint_names(tmp_path / "run")) == 4
    assert BASE_BYTES < bytes_in(tmp_path / "run") < 1.5 * BASE_BYTES

    expected = snapshot(resumed.model)
    for trainer in (resumed, unbroken):
        trainer.load_best()
    assert_identical(snapshot(resumed.model), snapshot(unbroken.model))
    shutil.copytree(tmp_path / "run/checkpoints/update-00000020", tmp_path / "copy")
    shutil.rmtree(tmp_path / "run")
    assert_identical(weights_in(tmp_path / "copy"), expected)
    assert "All checksums match" in stoker._C.inspect(tmp_path / "copy", False)


@pytest.mark.parametrize("kind", ["quantised", "bf16 with an EMA", "not in the optimizer"])
def test_other_kinds_of_base_are_shared(kind, tmp_path):
    def make(seed):
        model = adapted(seed)
        if kind == "quantised":
            return accelerate(stoker.quant.quantize_frozen(model, "q8_0"))
        if kind == "not in the optimizer":
            return accelerate(model.requires_grad_(), torch.optim.SGD(model[1].parameters()))
        return accelerate(model.bfloat16(), ema=stoker.EMA(model), dtype="p=bf16")

    accelerator = make(0)
    for name in "abc":
        trained(accelerator).save(tmp_path / name)
    assert bytes_in(tmp_path) < 1.4 * bytes_in(tmp_path / "c")
    (other := make(1)).load(tmp_path / "c")
    for part in {"model", "ema"} & accelerator.state_dict().keys():
        assert_identical(other.state_dict()[part], accelerator.state_dict()[part])


CHANGES = {
    "one element, through .data": lambda model: model[0][3].weight.data[7, 7].add_(1),
    "a small weight, through numpy": lambda model: model[0][0].bias.numpy().fill(3),
    "replaced": lambda model: setattr(model[0][3].weight, "data", torch.randn(400, 400)),
    "unfrozen": lambda model: model.requires_grad_(),
    "a teacher": lambda model: [p.data.mul_(0.99) for p in model[0].parameters()],
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("in_place", [False, True], ids=["new directories", "one directory"])
def test_a_frozen_weight_that_changes_is_never_stale(change, in_place, tmp_path):
    accelerator, saved = accelerate(adapted()), {}
    for save in range(6):
        if save in (2, 3):
            CHANGES[change](accelerator.model)
        directory = tmp_path / ("all" if in_place else str(save))
        trained(accelerator).save(directory, background=True)
        saved[directory] = snapshot(accelerator.model)
        assert_identical(weights_in(directory), saved[directory])
    for directory, expected in saved.items():
        assert_identical(weights_in(directory), expected)
        assert bytes_in(directory) < 1.2 * BASE_BYTES


def test_a_background_save_has_the_base_as_it_was(tmp_path):
    accelerator = accelerate(adapted())
    for name in "ab":
        expected = snapshot(accelerator.model)
        accelerator.save(tmp_path / name, background=True)
        accelerator.model[0][0].weight.data.add_(1)
        assert_identical(weights_in(tmp_path / name), expected)


@pytest.mark.parametrize("harm", [flip_byte, os.remove, lambda file: os.truncate(file, 99)])
def test_a_save_does_not_link_to_a_file_that_was_harmed(harm, tmp_path):
    (accelerator := accelerate(adapted())).save(tmp_path / "a")
    harm(tmp_path / "a/frozen.safetensors")
    accelerator.save(tmp_path / "b")
    assert_identical(weights_in(tmp_path / "b"), snapshot(accelerator.model))


def test_damage_that_only_reading_shows_fails_one_save(tmp_path):
    (accelerator := accelerate(adapted())).save(tmp_path / "a")
    before = (file := tmp_path / "a/frozen.safetensors").stat()
    flip_byte(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(OSError, match="damaged frozen weights"):
        accelerator.save(tmp_path / "b")
    assert not list((tmp_path / "b").glob("[!.]*"))
    accelerator.save(tmp_path / "b")
    assert_identical(weights_in(tmp_path / "b"), snapshot(accelerator.model))


def test_the_file_is_copied_where_it_cannot_be_linked(tmp_path):
    (accelerator := accelerate(adapted())).save(tmp_path / "a")
    file = tmp_path / "a/frozen.safetensors"
    file.rename(tmp_path / "elsewhere")
    file.symlink_to("../elsewhere")  # A link to this leads nowhere from a deeper directory.
    accelerator.save(tmp_path / "b/c")
    assert not (tmp_path / "b/c/frozen.safetensors").samefile(file)
    assert_identical(weights_in(tmp_path / "b/c"), snapshot(accelerator.model))


def test_the_scripts_own_base_stands_in_for_a_damaged_one_and_no_other_does(tmp_path):
    def trainer(epochs, run_dir=tmp_path, seed=0):
        return make_trainer(model=adapted(seed), averaged=True, epochs=epochs, run_dir=run_dir)

    (unbroken := trainer(3, None)).fit()
    trainer(2).fit()
    flip_byte(tmp_path / "checkpoints/update-00000010/frozen.safetensors", 200_000)
    with pytest.raises(ValueError, match="checksum, and this model has a different base"):
        trainer(3, seed=1).fit()
    with pytest.warns(UserWarning, match="nothing is lost"):
        (resumed := trainer(3)).fit()
    assert_identical(snapshot(resumed.model), snapshot(unbroken.model))
    assert_identical(weights_in(tmp_path), snapshot(unbroken.model))


def test_a_model_with_little_frozen_keeps_one_file_and_the_first_format(tmp_path):
    model = adapted().requires_grad_()
    model[0][0].requires_grad_(False)
    accelerate(model).save(tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["version"] == 1
    assert_identical(load_file(tmp_path / "model.safetensors"), model.state_dict())


def slightly_other():
    model = adapted()
    model[0][0].weight.data[3, 3] += 0.01
    return model


@pytest.mark.parametrize(("other", "seed"), [(slightly_other, 0), (lambda: adapted(1), 1)])
def test_fit_refuses_a_different_base_and_load_restores_the_runs(other, seed, tmp_path):
    def seeded_before_building(make, seed, **options):
        trainer = make_trainer(model=make(), seed=seed, run_dir=tmp_path, **options)
        torch.rand(())  # As the model's layers would have.
        return trainer

    (first := seeded_before_building(adapted, 0)).fit()
    second = seeded_before_building(other, seed, epochs=2)
    before = snapshot(second.model)
    with pytest.raises(ValueError, match=r"different base.*'0\.0\.weight'.*load\(\)"):
        second.fit()
    assert_identical(snapshot(second.model), before)
    second.load(tmp_path)
    assert_identical(snapshot(second.model), snapshot(first.model))
    second.fit()
    make_trainer(model=adapted(), epochs=3, run_dir=tmp_path).fit()


def test_a_layer_that_is_drawn_before_the_script_sets_its_seed_resumes(tmp_path):
    (first := make_trainer(model=adapted(), run_dir=tmp_path)).fit()
    (second := make_trainer(model=slightly_other(), epochs=2, run_dir=tmp_path)).fit()
    assert_identical(second.model[0][0].weight, first.model[0][0].weight)


def test_frozen_layers_that_an_unseeded_script_draws_at_random_resume(tmp_path):
    def trainer(epochs, seed):
        made = make_trainer(model=adapted(seed), epochs=epochs, run_dir=tmp_path)
        torch.manual_seed(seed)
        return made

    (first := trainer(1, 2**60)).fit()
    with pytest.warns(UserWarning, match="no seed"):
        (second := trainer(2, 2**60 + 1)).fit()
    assert_identical(second.model[0][3].weight, first.model[0][3].weight)


@pytest.mark.slow
def test_a_base_of_tensor_subclasses_is_saved_and_resumed(tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def run(epochs, run_dir):
        model = adapted()
        quantize_(model[0], Int8WeightOnlyConfig())
        make_trainer(model=model, epochs=epochs, run_dir=run_dir).fit()
        return model[1].state_dict()

    run(1, tmp_path)
    assert_identical(run(2, tmp_path), run(2, None))


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["dp:2", "fsdp:2"])
def test_ranks_share_their_base_too(mesh, tmp_path):
    def work(_):
        for names in ("ab", "c"):
            model = adapted(seed=len(names))
            model[0][1] = nn.Identity()
            accelerator = accelerate_on_mesh(model, torch.optim.SGD(model.parameters()), mesh=mesh)
            if names == "c":
                accelerator.load(tmp_path / "b")
            for name in names:
                trained(accelerator).save(tmp_path / name)
        return accelerator.full_state_dict()

    expected = on_ranks(2, work)[0]
    assert bytes_in(tmp_path) < 1.3 * BASE_BYTES
    assert json.loads((tmp_path / "c/manifest.json").read_text())["version"] == 3
    for name in "ab":
        shutil.rmtree(tmp_path / name)
    (model := adapted())[0][1] = nn.Identity()
    assert_identical(weights_in(tmp_path / "c", model), [*expected.values()])
