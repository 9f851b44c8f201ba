"""Small jobs for Transformers' Trainer, TRL's SFTTrainer and Lightning, as their docs teach.

Each has dropout, shuffling, random augmentation, accumulation, a schedule and evaluation. A job is
made, may be attached through its `trainer`, and is then trained by its host's own call.
"""

import os
import random
from pathlib import Path

import lightning.pytorch
import numpy as np
import torch
import torch.nn.functional as F
import torchmetrics
import transformers
from offline import import_offline
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import stoker

WORDS, LENGTH = 64, 12


def ranks():
    return int(os.environ.get("WORLD_SIZE", 1))


class Tokens(Dataset):
    """Replaces a few tokens, by every global generator and by one of its own."""

    def __init__(self, count, length=LENGTH):
        generator = torch.Generator().manual_seed(count)
        self.tokens = torch.randint(2, WORDS, (count, length), generator=generator)
        self.own = np.random.default_rng(3)

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        tokens = self.tokens[index].clone()
        tokens[0] = torch.randint(2, WORDS, ())
        tokens[1], tokens[2] = random.randrange(2, WORDS), np.random.randint(2, WORDS)
        tokens[3] = self.own.integers(2, WORDS)
        return {"input_ids": tokens, "labels": tokens}


class TokenStream(IterableDataset):
    """The same, shuffled as it goes, and with no length."""

    def __init__(self, count):
        self.samples = Tokens(count)

    def __iter__(self):
        worker = get_worker_info()
        share = range(
            worker.id if worker else 0, len(self.samples), worker.num_workers if worker else 1
        )
        for index in random.sample(share, len(share)):
            yield self.samples[index]


def llama(width=16, layers=1):
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=2,
        attention_dropout=0.1,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
    )
    return transformers.LlamaForCausalLM(config)


def tokenizer():
    words = ["<pad>", "<eos>", *(f"w{index}" for index in range(2, WORDS))]
    inner = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>"
    )


class AfterUpdates(transformers.TrainerCallback):
    def __init__(self, call):
        self.call = call

    def on_step_end(self, args, state, control, **_):
        self.call(state.global_step)


class TransformersJob:
    """`options` are TrainingArguments. `after_update` is given the number of each."""

    def __init__(
        self, folder, *, after_update=None, model=llama, data=None, callbacks=(), **options
    ):
        transformers.set_seed(0)
        defaults = {
            "output_dir": str(folder),
            "use_cpu": True,
            "ddp_backend": "gloo" if ranks() > 1 else None,
            "ddp_find_unused_parameters": False,
            "per_device_train_batch_size": 3,
            # A batch for each worker. Garbage collection would close an unused queue twice.
            "per_device_eval_batch_size": 3,
            "gradient_accumulation_steps": 2,
            "num_train_epochs": 2,
            "learning_rate": 1e-2,
            "warmup_steps": 2,
            "eval_strategy": "steps",
            "eval_steps": 3,
            "save_steps": 1,
            "logging_steps": 3,
            "report_to": [],
            "disable_tqdm": True,
            "dataloader_pin_memory": False,
        }
        callbacks = [*callbacks, *([AfterUpdates(after_update)] if after_update else [])]
        self.trainer = self.make_trainer(model(), data, defaults | options, callbacks)
        self.trainer.remove_callback(transformers.PrinterCallback)

    def make_trainer(self, model, data, options, callbacks):
        return transformers.Trainer(
            model,
            transformers.TrainingArguments(**options),
            train_dataset=Tokens(20 * ranks()) if data is None else data,
            eval_dataset=Tokens(5),
            callbacks=callbacks,
        )

    def train(self, checkpoint=None):
        self.trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))

    def resume(self):
        """From the newest checkpoint, if there is one."""
        is_begun = any(Path(self.trainer.args.output_dir).glob("checkpoint-*"))
        self.trainer.train(resume_from_checkpoint=is_begun)

    def outcome(self):
        trls = ("num_tokens", "entropy", "mean_token_accuracy")
        names = ("loss", "eval_loss", "learning_rate", "grad_norm", *trls)
        records = self.trainer.state.log_history
        log = [
            (each["step"], name, each[name]) for each in records for name in names if name in each
        ]
        return {"weights": dict(self.trainer.model.state_dict()), "log": log}


def preempt_at(job, hook, step):
    """Does what SIGTERM's timer does under `enable_jit_checkpoint`, just before that hook."""
    callbacks = job.trainer.callback_handler.callbacks
    (manager,) = (each.jit_manager for each in callbacks if hasattr(each, "jit_manager"))

    def request(args, state, control, **_):
        manager.is_checkpoint_requested |= state.global_step == step

    callbacks.insert(0, transformers.TrainerCallback())
    setattr(callbacks[0], hook, request)


class Masking:
    """A collator that hides some of another's tokens at random."""

    def __init__(self, collate):
        self.collate = collate

    def __call__(self, samples):
        batch = self.collate(samples)
        share = (random.random() + np.random.rand()) / 4
        batch["input_ids"].masked_fill_(torch.rand(batch["input_ids"].shape) < share, 2)
        return batch


class SftJob(TransformersJob):
    """LoRA on texts."""

    def make_trainer(self, model, data, options, callbacks):
        peft, trl, datasets = map(import_offline, ("peft", "trl", "datasets"))
        datasets.disable_progress_bars()

        def texts(count):
            rows = Tokens(count).tokens.tolist()
            lines = [
                " ".join(f"w{token}" for token in row[at % 4 :]) for at, row in enumerate(rows)
            ]
            return datasets.Dataset.from_dict({"text": lines})

        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(**{"bf16": False} | options),
            train_dataset=texts(20 * ranks()) if data is None else data,
            eval_dataset=texts(5),
            processing_class=tokenizer(),
            peft_config=peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"),
            callbacks=callbacks,
        )
        trainer.data_collator = Masking(trainer.data_collator)
        return trainer


def mlp(width=16):
    return nn.Sequential(
        nn.Embedding(WORDS, width),
        nn.Flatten(),
        nn.Linear(LENGTH * width, width),
        nn.BatchNorm1d(width),
        nn.GELU(),
        nn.Dropout(0.1),
        nn.Linear(width, WORDS),
    )


def module_class(package):
    class Module(package.LightningModule):
        """Its hooks draw, and keep an average and a log, so a hook that is left out shows."""

        def __init__(self, network, schedule, after_update):
            super().__init__()
            self.network, self.schedule, self.after_update = network, schedule, after_update
            self.mean_loss = torchmetrics.MeanMetric()
            self.register_buffer("trace", torch.zeros((), dtype=torch.float64))
            self.records = []

        def loss_of(self, batch):
            parts = batch if isinstance(batch, (list, tuple)) else [batch]
            tokens = torch.cat([part["input_ids"] for part in parts if part is not None])
            return F.cross_entropy(self.network(tokens), tokens[:, -1])

        def training_step(self, batch):
            loss = self.loss_of(batch)
            self.mean_loss(loss.detach())
            self.log("loss", loss, on_step=False, on_epoch=True, batch_size=1, sync_dist=True)
            self.log("mean_loss", self.mean_loss, on_step=False, on_epoch=True)
            return loss

        def validation_step(self, batch):
            self.log("val_loss", self.loss_of(batch), batch_size=1, sync_dist=True)

        def on_train_start(self):
            torch.rand(())

        def on_train_epoch_start(self):
            torch.rand(())

        def on_train_batch_end(self, outputs, batch, index):
            first = batch[0] if isinstance(batch, (list, tuple)) else batch
            seen = outputs["loss"] + first["input_ids"].sum() + index + random.random()
            self.trace.mul_(0.9).add_(seen)
            if self.after_update:
                self.after_update(self.global_step)

        def on_validation_end(self):
            if not self.trainer.sanity_checking:
                self.record("val_loss")

        def on_train_epoch_end(self):
            self.record("loss")
            self.record("mean_loss")

        def record(self, name):
            value = self.trainer.callback_metrics[name].item()
            self.records.append(
                (self.current_epoch, self.global_step, name, value, random.random())
            )

        def on_save_checkpoint(self, checkpoint):
            checkpoint["records"] = list(self.records)

        def on_load_checkpoint(self, checkpoint):
            self.records = checkpoint["records"]

        def configure_optimizers(self):
            optimizer, kinds = torch.optim.AdamW(self.parameters(), 1e-2), torch.optim.lr_scheduler
            if self.schedule in ("step", "epoch"):
                schedule = {
                    "scheduler": kinds.ExponentialLR(optimizer, 0.98),
                    "interval": self.schedule,
                }
            else:
                plateau = kinds.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.5)
                schedule = {"scheduler": plateau, "monitor": self.schedule}
            return {"optimizer": optimizer, "lr_scheduler": schedule}

    return Module


class LightningJob:
    """`options` are the Trainer's. `schedule` is an interval, or a metric whose plateaus count."""

    def __init__(
        self,
        folder,
        *,
        after_update=None,
        model=mlp,
        loader=None,
        workers=None,
        saving=None,
        schedule="step",
        callbacks=(),
        package=lightning.pytorch,
        **options,
    ):
        transformers.set_seed(0)
        workers = workers or {}
        self.module = module_class(package)(model(), schedule, after_update)
        if loader is None:
            loader = DataLoader(Tokens(20 * ranks()), 3, shuffle=True, **workers)
        self.loader = loader
        self.val_loader = DataLoader(Tokens(9), 3, **workers)
        saving = {"every_n_train_steps": 1, "save_top_k": -1} if saving is None else saving
        defaults = {
            "accelerator": "cpu",
            "devices": ranks(),
            "strategy": "ddp" if ranks() > 1 else "auto",
            "max_epochs": 2,
            "accumulate_grad_batches": 2,
            "val_check_interval": 3,
            "gradient_clip_val": 1.0,
            "logger": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "callbacks": [*callbacks, package.callbacks.ModelCheckpoint(folder, **saving)],
        }
        self.trainer = package.Trainer(**defaults | options)

    def train(self, checkpoint=None):
        self.trainer.fit(self.module, self.loader, self.val_loader, ckpt_path=checkpoint)

    def resume(self):
        self.train("last")

    def outcome(self):
        return {"weights": dict(self.module.state_dict()), "log": self.module.records}


JOBS = {"transformers": TransformersJob, "trl": SftJob, "lightning": LightningJob}


def attach(job, **options):
    stoker.attach(job.trainer, **options)
    return job


def differences(got, expected):
    """The names of what is not the same, bit for bit. A NaN differs."""
    weights = expected["weights"]
    differing = [name for name in weights if not torch.equal(got["weights"][name], weights[name])]
    return differing + ["the log"] * (got["log"] != expected["log"])


def import_hosts(hosts):
    """All that they import lazily, for a process that is about to fork."""
    import_offline("peft")
    needed = [transformers.Trainer, transformers.LlamaForCausalLM]
    if "trl" in hosts:
        needed.append(import_offline("trl").SFTTrainer)
    return needed
