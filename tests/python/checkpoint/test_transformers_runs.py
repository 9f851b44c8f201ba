"""A run moves over from Transformers' Trainer, and ends as it would have there."""

import json
import shutil

import pytest
import torch
from pretrained import library, rows, tiny, with_lora
from runs import quiet
from support import assert_identical, snapshot
from torch.utils.data import DataLoader

import stoker

pytestmark = pytest.mark.slow

# Five batches an epoch make windows of 2, 2 and 1.
ROWS, UPDATES, SEED = rows(20), 9, 3


def make_model(job, seed=0):
    if job == "lora":
        base = tiny("LlamaForCausalLM")
        return with_lora(base, lora_dropout=0.1, modules_to_save=["norm"]).train()
    if job == "experts":
        return tiny("MixtralForCausalLM", seed).train()
    return tiny("LlamaForCausalLM", seed, attention_dropout=0.1, tie_word_embeddings=True).train()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For each job, its output_dir and the weights with which Transformers ended."""
    transformers, made = library("transformers"), {}
    for job in ("whole", "lora", "experts"):
        arguments = transformers.TrainingArguments(
            tmp_path_factory.mktemp(job),
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            max_steps=UPDATES,
            warmup_steps=2,
            learning_rate=0.01,
            adam_epsilon=1e-4,
            weight_decay=0.0 if job == "lora" else 0.1,
            save_steps=1,
            seed=SEED,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        transformers.Trainer(model := make_model(job), arguments, train_dataset=ROWS).train()
        made[job] = tmp_path_factory.getbasetemp() / arguments.output_dir, model.state_dict()
    return made


def decay_groups(model):
    """In another order than Transformers', and with options that loading must replace."""
    named = [*model.named_parameters()][::-1]
    return [{"params": [p for _, p in named if (p.dim() > 1) == side]} for side in (False, True)]


def same_loader(batch_size=4):
    sampler = library("accelerate.data_loader").SeedableRandomSampler(ROWS, data_seed=SEED)
    return DataLoader(ROWS, batch_size, sampler=sampler)


def make_trainer(model, optimizer, schedule="theirs", loader=None, **options):
    schedules = {
        "theirs": lambda: library("transformers").get_scheduler("linear", optimizer, 2, UPDATES),
        "ours": lambda: stoker.get_scheduler("linear", optimizer, 2, UPDATES),
        "longer": lambda: stoker.get_scheduler("linear", optimizer, 2, 2 * UPDATES),
        "other": lambda: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9),
        None: lambda: None,
    }
    return stoker.Trainer(
        model,
        optimizer,
        loader or same_loader(),
        scheduler=schedules[schedule](),
        config=quiet(grad_accum_steps=2),
        device="cpu",
        **{"max_updates": UPDATES} | options,
    )


def assert_ends_alike(model, expected):
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize(
    ("job", "step", "kind", "schedule"),
    [
        ("whole", 4, torch.optim.AdamW, "theirs"),
        ("whole", 3, stoker.FusedAdamW, "ours"),
        ("lora", 5, torch.optim.AdamW, "ours"),
        ("experts", 1, torch.optim.AdamW, "theirs"),
    ],
)
def test_a_trainer_goes_on_as_transformers_does(job, step, kind, schedule, runs):
    folder, expected = runs[job]
    model = make_model(job, seed=1)
    optimizer = kind(model.parameters() if job == "lora" else decay_groups(model))
    trainer = make_trainer(model, optimizer, schedule)
    trainer.load(folder / f"checkpoint-{step}")
    assert (trainer.updates, trainer.epoch) == (step, step // 3)
    trainer.fit()
    assert_ends_alike(model, expected)


def test_the_moved_run_has_checkpoints_of_its_own(runs, tmp_path):
    folder, expected = runs["whole"]
    for limit in (5, UPDATES):
        model = make_model("whole", seed=limit)
        optimizer = torch.optim.AdamW(decay_groups(model))
        trainer = make_trainer(model, optimizer, max_updates=limit, run_dir=tmp_path)
        if limit == 5:
            trainer.load(folder / "checkpoint-4")
        trainer.fit()
    assert_ends_alike(model, expected)


def test_an_accelerator_takes_the_newest_in_an_output_dir(runs, tmp_path):
    folder, expected = runs["whole"]
    for step in (2, 7):
        shutil.copytree(folder / f"checkpoint-{step}", tmp_path / f"checkpoint-{step}")
    model = make_model("whole", seed=1)
    optimizer, ema = torch.optim.AdamW(decay_groups(model)), stoker.EMA(model)
    schedule = stoker.get_scheduler("linear", optimizer, 2, UPDATES)
    config = quiet(grad_accum_steps=2)
    accelerator = stoker.Accelerator(
        model, optimizer, same_loader(), config, scheduler=schedule, ema=ema, device="cpu"
    )
    accelerator.load(tmp_path)
    assert (accelerator.dataloader.epoch, accelerator.dataloader.batch) == (2, 2)
    assert_identical(ema.state_dict()["averages"], dict(model.named_parameters()))
    for batch in accelerator.dataloader:
        accelerator.step(batch, lambda model, batch: model(**batch).loss)
    assert_ends_alike(model, expected)


def frozen_head(model):
    model.model.norm.requires_grad_(False)
    return torch.optim.AdamW(decay_groups(model))


@pytest.mark.parametrize(
    ("message", "make_optimizer", "schedule"),
    [
        ("weight_decay=0.0 for .* one group", lambda m: torch.optim.AdamW(m.parameters()), "ours"),
        ("another kind than this run's 'sgd'", lambda m: torch.optim.SGD(decay_groups(m)), "ours"),
        ("another kind than this run's 'lion'", lambda m: stoker.Lion(decay_groups(m)), "ours"),
        ("does not have", lambda m: torch.optim.AdamW(decay_groups(m)[:1]), "ours"),
        ("freeze the same layers", frozen_head, "ours"),
        ("CosineAnnealingLR", lambda m: torch.optim.AdamW(decay_groups(m)), "other"),
    ],
)
def test_what_does_not_fit_is_named_and_nothing_changes(message, make_optimizer, schedule, runs):
    before = snapshot(model := make_model("whole", seed=1))
    trainer = make_trainer(model, optimizer := make_optimizer(model), schedule)
    with pytest.raises(ValueError, match=f"checkpoint-4.*{message}"):
        trainer.load(runs["whole"][0] / "checkpoint-4")
    assert_identical(snapshot(model), before)
    assert (trainer.updates, len(optimizer.state)) == (0, 0)


@pytest.mark.parametrize(
    ("message", "harm"),
    [
        ("no optimizer.pt", lambda folder: (folder / "optimizer.pt").unlink()),
        ("optimizer.pt is damaged", lambda folder: (folder / "optimizer.pt").write_bytes(b"PK")),
        ("more than tensors", lambda folder: torch.save(json.dumps, folder / "scheduler.pt")),
        ("global_step", lambda folder: (folder / "trainer_state.json").write_text("{}")),
    ],
)
def test_a_damaged_folder_is_refused(message, harm, runs, tmp_path):
    harm(shutil.copytree(runs["whole"][0] / "checkpoint-4", tmp_path / "copy"))
    model = make_model("whole")
    with pytest.raises(ValueError, match=f"copy.*{message}"):
        make_trainer(model, torch.optim.AdamW(decay_groups(model))).load(tmp_path / "copy")


@pytest.mark.parametrize(
    ("message", "schedule", "batch_size"),
    [
        ("no 'scheduler'", None, 4),
        ("this run's schedule gives", "longer", 4),
        ("epoch 2 starts again", "ours", 2),
    ],
)
def test_what_does_not_carry_over_is_told(message, schedule, batch_size, runs):
    model = make_model("whole")
    optimizer = torch.optim.AdamW(decay_groups(model))
    trainer = make_trainer(model, optimizer, schedule, same_loader(batch_size))
    with pytest.warns(UserWarning, match=message):
        trainer.load(runs["whole"][0] / "checkpoint-4")


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("within", ["", f"checkpoint-{UPDATES}"])
def test_export_says_that_such_a_folder_loads_as_it_is(within, merge, runs, tmp_path):
    with pytest.raises(ValueError, match=f"checkpoint-{UPDATES}' was saved by Transformers"):
        stoker.export_weights(runs["lora"][0] / within, tmp_path / "out", merge=merge)
    assert not (tmp_path / "out").exists()
