"""A memory budget within the hosts' own loops."""

import gc
import os
import pickle
import re
from typing import NamedTuple

import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers
from budgets import convolutional, held_bytes, is_on_disk, tall, texts, wide
from jobs import on_ranks
from offline import import_offline
from support import assert_identical, classify, snapshot
from torch.utils.data import DataLoader

import stoker

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:lightning")]
QUIET = {"use_cpu": True, "disable_tqdm": True, "logging_steps": 1, "learning_rate": 1e-3}
PLAIN = object()


def llama(width=64, depth=4):
    transformers.set_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": depth}
    config = transformers.LlamaConfig(
        vocab_size=200, num_attention_heads=4, attention_dropout=0.1, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def rows(lengths):
    ids = [torch.randint(200, (n,), generator=torch.Generator().manual_seed(n)) for n in lengths]
    return [{"input_ids": each.roll(at), "labels": each.roll(at)} for at, each in enumerate(ids)]


class Host(NamedTuple):
    trainer: object
    model: torch.nn.Module
    train: object
    logs: object


def in_transformers(folder, model=None, lengths=(96,) * 32, kind=transformers.Trainer, **options):
    options = {"num_train_epochs": 1, "eval_strategy": "epoch", "save_steps": 2, **QUIET, **options}
    arguments = transformers.TrainingArguments(folder, **options)
    data = rows(lengths)
    trainer = kind(model or llama(), arguments, train_dataset=data, eval_dataset=data[:8])

    def logs():
        is_timing = re.compile("runtime|per_second").search
        history = trainer.state.log_history
        return [{k: v for k, v in entry.items() if not is_timing(k)} for entry in history]

    return Host(trainer, trainer.model, lambda **how: trainer.train(**how), logs)


def wide_in_transformers(folder):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    return in_transformers(folder, llama(256), (8,) * 16, **options)


def in_trl(folder):
    import_offline("peft")
    from datasets import Dataset
    from peft import LoraConfig
    from tokenizers import Tokenizer, models
    from trl import SFTConfig, SFTTrainer

    words = Tokenizer(models.WordLevel({str(number): number for number in range(200)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="1"
    )
    trainer = SFTTrainer(
        llama(depth=6),
        SFTConfig(folder, num_train_epochs=1, bf16=False, activation_checkpointing=False, **QUIET),
        train_dataset=Dataset.from_list([{"input_ids": r["labels"]} for r in rows([96] * 32)]),
        processing_class=tokenizer,
        peft_config=LoraConfig(target_modules="all-linear", lora_dropout=0.1),
    )
    names = ("loss", "grad_norm", "num_tokens", "entropy")

    def logs():
        return [[entry[n] for n in names] for entry in trainer.state.log_history if "loss" in entry]

    return Host(trainer, trainer.model, lambda **how: trainer.train(**how), logs)


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model, self.calls = model, []

    def training_step(self, batch):
        loss = classify(self.model, batch)
        self.calls.append(loss.item())
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.calls.append(classify(self.model, batch).item())

    def on_before_optimizer_step(self, optimizer):
        self.calls.append(
            lightning.pytorch.utilities.grad_norm(self, 2)["grad_2.0_norm_total"].item()
        )

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def in_lightning(folder, model=None, batches=None, kind=Module, **options):
    module = kind(tall() if model is None else model)
    loader = DataLoader(batches or texts(4), batch_size=None)
    options = {"max_epochs": 1, "accelerator": "cpu", "enable_progress_bar": False, **options}
    options.setdefault("gradient_clip_val", 0.5)
    trainer = lightning.Trainer(
        default_root_dir=folder, logger=False, limit_val_batches=1, **options
    )

    def train(**how):
        torch.manual_seed(0)
        trainer.fit(module, loader, loader, **how)

    return Host(trainer, module, train, lambda: module.calls)


def wide_in_lightning(folder):
    return in_lightning(folder, wide(), texts(6, rows=2, length=8), accumulate_grad_batches=2)


def convolutional_in_lightning(folder):
    model = convolutional(torch.nn.SiLU)
    return in_lightning(folder, model, [(torch.randn(16, 3, 24, 24), torch.arange(16) % 5)] * 4)


class Trained(NamedTuple):
    weights: dict
    logs: list
    peak_bytes: int
    plan: str | None


def trained(make, folder, budget=None, **how):
    """The peak is of the model and of all that the run puts in RAM."""
    stoker.enable().disable()  # From here on the pool counts.
    gc.collect()
    host = make(folder)
    if budget is not PLAIN:
        assert stoker.attach(host.trainer, budget) is host.trainer
    others = stoker.pool_stats().live_bytes - held_bytes(host.model)
    stoker.reset_pool_peak()
    host.train(**how)
    peak = stoker.pool_stats().peak_bytes - others
    plan = None if budget is PLAIN else host.trainer.stoker.report().features.get("memory budget")
    return Trained(snapshot(host.model), host.logs(), peak, plan)


def assert_within(run, budget):
    """Tensors under 4 KiB never go to the disk."""
    assert run.peak_bytes <= budget + (128 << 10), run.plan


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (in_transformers, "recomputes"),
        (wide_in_transformers, "optimizer state"),
        (in_trl, "made on the disk"),  # Its loss has one buffer that is over half the peak.
        (in_lightning, "recomputes"),
        (wide_in_lightning, "optimizer state"),
        (convolutional_in_lightning, "recomputes"),
    ],
)
def test_a_host_trains_in_half_its_peak_with_the_same_weights_and_logs(make, remedy, tmp_path):
    plain, roomy = trained(make, tmp_path / "a", PLAIN), trained(make, tmp_path / "b")
    tight = trained(make, tmp_path / "c", budget := plain.peak_bytes // 2)
    assert_within(tight, budget)
    assert remedy in tight.plan
    assert "Recovered" not in tight.plan
    assert_identical(tight.weights, roomy.weights)
    assert tight.logs == roomy.logs
    torch.testing.assert_close(tight.logs, plain.logs, rtol=1e-3, atol=1e-5)


def test_offloaded_weights_are_saved_evaluated_and_resumed_within_the_budget(tmp_path):
    roomy = trained(wide_in_transformers, tmp_path / "a")
    budget = roomy.peak_bytes // 5
    host = wide_in_transformers(tmp_path / "b")
    stoker.attach(host.trainer, budget).train()
    assert is_on_disk(host.model.lm_head.weight)
    assert host.trainer.evaluate()["eval_loss"] == roomy.logs[-2]["eval_loss"]
    saved = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "b" / "checkpoint-4")
    assert_identical(snapshot(saved), roomy.weights)

    checkpoint = str(tmp_path / "b" / "checkpoint-2")
    resumed = trained(
        wide_in_transformers, tmp_path / "c", 2 * budget, resume_from_checkpoint=checkpoint
    )
    assert_identical(resumed.weights, roomy.weights)
    assert_within(resumed, 2 * budget)


def test_a_longer_batch_is_planned_for_and_an_unforeseen_need_is_recovered_from(tmp_path):
    class Hungry(Module):
        def training_step(self, batch):
            is_hungry = len(self.calls) > 12
            held = torch.ones(2**19 if is_hungry else 1)
            return super().training_step(batch) * held[0]

    batches = [*texts(2, length=12), *texts(8, length=48)]

    def make(folder):
        return in_lightning(folder, batches=batches, kind=Hungry)

    roomy = trained(make, tmp_path / "a")
    tight = trained(make, tmp_path / "b", budget := roomy.peak_bytes // 2)
    assert_within(tight, budget)
    assert re.search("recomputes.*Recovered from running out of memory (once|2 times)", tight.plan)
    assert_identical(tight.weights, roomy.weights)
    assert tight.logs == roomy.logs


def test_a_budget_that_cannot_be_met_is_refused_before_any_update_with_one_that_can(tmp_path):
    host = in_transformers(tmp_path)
    before = snapshot(host.model)
    with pytest.raises(ValueError, match="cannot be met") as refusal:
        stoker.attach(host.trainer, "256KiB").train()
    assert_identical(snapshot(host.model), before)
    transformers.set_seed(host.trainer.args.seed)
    stoker.attach(host.trainer, re.search("'(.*)'", str(refusal.value))[1]).train()
    assert_identical(snapshot(host.model), trained(in_transformers, tmp_path / "b").weights)


def test_an_alias_that_a_callback_took_earlier_follows_its_offloaded_weight(tmp_path):
    host = wide_in_lightning(tmp_path)
    aliases = host.model.state_dict()
    stoker.attach(host.trainer, "8MiB")
    host.train()
    assert is_on_disk(host.model.model.blocks[1].up.weight)
    assert_identical(aliases, host.model.state_dict())


def test_blocks_that_read_a_cache_of_earlier_tokens_are_not_recomputed(tmp_path):
    peft = import_offline("peft")

    def make(folder):
        prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
        return in_transformers(folder, peft.get_peft_model(llama(), prefix), save_strategy="no")

    roomy = trained(make, tmp_path)
    tight = trained(make, tmp_path, roomy.peak_bytes // 2)
    assert "offloads activations" in tight.plan
    assert_identical(tight.weights, roomy.weights)


def test_after_an_error_the_process_is_as_it_was(tmp_path):
    class Failing(Module):
        def training_step(self, batch):
            super().training_step(batch)
            raise KeyError("mine")

    host = in_lightning(tmp_path, kind=Failing)
    stoker.attach(host.trainer, "8MiB")
    with pytest.raises(KeyError, match="mine"):
        host.train()
    taken = host.trainer.stoker.report().ops
    large = torch.ones(2048, 2048)
    assert not is_on_disk(large)
    F.gelu(large)
    assert host.trainer.stoker.report().ops == taken
    assert not any("forward" in vars(module) for module in host.model.modules())


def test_a_tensor_that_is_changed_after_it_was_saved_raises_in_the_measured_pass_too(tmp_path):
    class Careless(Module):
        def training_step(self, batch):
            return self.model(batch[0]).exp().add_(1).mean()

    host = in_lightning(tmp_path, kind=Careless)
    stoker.attach(host.trainer, "64MiB")
    with pytest.raises(RuntimeError, match="inplace"):
        host.train()
    assert host.trainer.global_step == 0


class Broadcasting(transformers.TrainerCallback):
    def __init__(self, weight, rank):
        self.weight, self.rank = weight, rank

    def on_train_end(self, *_, **__):
        torch.distributed.broadcast(self.weight.data.fill_(self.rank), src=1)


def test_two_ranks_whose_passes_talk_and_whose_plans_differ_stay_in_step(tmp_path):
    def work(rank):
        os.environ |= {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0"}
        runs = [
            trained(in_trl, tmp_path / name, budget)
            for name, budget in (("a", None), ("b", ["60MiB", "1GiB"][rank]))
        ]
        # A collective must write to an offloaded weight itself, and not to a copy.
        host = in_transformers(tmp_path / "c", llama(256), (8,) * 4, save_strategy="no")
        weight = host.model.lm_head.weight
        host.trainer.add_callback(Broadcasting(weight, rank))
        stoker.attach(host.trainer, "32MiB").train()
        assert is_on_disk(weight)
        assert (weight == 1).all()
        return [(run.weights, run.logs, run.plan) for run in runs]

    (roomy, tight), (_, other) = on_ranks(2, work)
    assert_identical(tight[0], roomy[0])
    assert_identical(other[0], roomy[0])
    assert tight[1] == roomy[1]
    assert "made on the disk" in tight[2]
    assert "fits the budget of 1.00 GiB" in other[2]


def test_what_a_budget_cannot_be_kept_with_is_refused_by_name(tmp_path):
    def refused(name, host):
        with pytest.raises(ValueError, match=f"memory_budget='1GiB' cannot be kept with {name}"):
            stoker.attach(host.trainer, "1GiB") and host.train()

    class Manual(Module):
        automatic_optimization = False

    class Searching(Module):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters())

    deepspeed = in_transformers(tmp_path)
    deepspeed.trainer.args.deepspeed = {"zero_optimization": {"stage": 2}}
    refused("DeepSpeed", deepspeed)
    assert not hasattr(deepspeed.trainer, "stoker")
    refused("torch_compile", in_transformers(tmp_path, torch_compile=True))
    refused("torch.compile", in_lightning(tmp_path, torch.compile(tall())))
    refused("manual optimization", in_lightning(tmp_path, kind=Manual, gradient_clip_val=None))
    finder = lightning.pytorch.callbacks.BatchSizeFinder()
    refused("BatchSizeFinder", in_lightning(tmp_path, callbacks=[finder]))
    refused("LBFGS", in_lightning(tmp_path, kind=Searching))


def test_bad_arguments_are_refused_at_once(tmp_path):
    trainer = in_lightning(tmp_path).trainer
    with pytest.raises(ValueError, match="memory_budget"):
        stoker.attach(trainer, "plenty")
    with pytest.raises(ValueError, match="without a memory_budget"):
        stoker.attach(trainer, spill_dir=tmp_path)
    with pytest.raises(TypeError, match=r"Tower; for any other loop, call stoker.enable\(\)"):
        stoker.attach(tall())
    assert not hasattr(trainer, "stoker")


def test_an_attached_trainer_can_be_sent_to_the_processes_that_it_spawns(tmp_path):
    host = in_lightning(tmp_path)
    trainer = pickle.loads(pickle.dumps(stoker.attach(host.trainer, "1GiB")))
    trainer.fit(host.model, DataLoader(texts(2), batch_size=None))
    assert "fits the budget" in trainer.stoker.report().features["memory budget"]
