"""Fine-tune a Hugging Face language model with LoRA adapters over a quantised base.

It needs `transformers` and `peft`. Flags override the file: --config finetune.yaml --lora.rank 4
"""

import sys
from dataclasses import dataclass, field
from typing import Any, Literal

import peft
import torch
from language import language_loss, token_rows
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

import stoker
from stoker.aparser import Argu, ConfigError, DataClassArgumentParser
from stoker.quant import quantize_frozen


@dataclass
class Lora:
    rank: int = 8
    alpha: int = 16
    dropout: float = 0.0


@dataclass
class Run:
    model: str = Argu(help="a name on the Hugging Face hub, or a folder")
    text: str | None = Argu(help="a file to train on; else Python's own manual", default=None)
    output: str | None = Argu(help="a folder for the adapters", default=None)
    format: Literal["nf4", "q8_0"] = "nf4"
    context: int = Argu(help="tokens in a row", default=128)
    batch_size: int = 4
    updates: int = 60
    lora: Lora = field(default_factory=Lora)
    optimizer: stoker.OptimizerConfig = field(default_factory=stoker.OptimizerConfig)
    accelerator: stoker.AcceleratorConfig = field(default_factory=stoker.AcceleratorConfig)


def weight_bytes(model: nn.Module) -> str:
    return stoker.format_bytes(sum(each.nbytes for each in [*model.parameters(), *model.buffers()]))


def adapted_model(run: Run) -> Any:
    model = AutoModelForCausalLM.from_pretrained(run.model, dtype=torch.float32)
    before = weight_bytes(model)
    quantize_frozen(model.requires_grad_(False), run.format)
    print(f"weights: {before} in fp32, {weight_bytes(model)} with {run.format} layers")
    adapters = peft.LoraConfig(
        r=run.lora.rank,
        lora_alpha=run.lora.alpha,
        lora_dropout=run.lora.dropout,
        target_modules="all-linear",
        fan_in_fan_out=model.config.model_type == "gpt2",
    )
    return peft.get_peft_model(model, adapters)


def main() -> None:
    try:
        (run,) = DataClassArgumentParser(Run, description=__doc__).parse_args_into_dataclasses()
    except (ConfigError, OSError) as error:
        sys.exit(str(error))
    torch.manual_seed(0)
    train_rows, held_out_rows = token_rows(run.model, run.text, run.context)
    model = adapted_model(run)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, scheduler = stoker.OptimizerFactory.from_config(run.optimizer, trained)
    trainer = stoker.Trainer(
        model,
        optimizer,
        DataLoader(train_rows, run.batch_size, shuffle=True),
        DataLoader(held_out_rows, run.batch_size),
        forward_fn=language_loss,
        scheduler=scheduler,
        max_updates=run.updates,
        config=run.accelerator,
    )
    before = trainer.validate()["val_loss"]
    after = trainer.fit()["val_loss"][-1]
    print(f"validation loss: {before:.3f} at first, {after:.3f} after {trainer.updates} updates")
    if run.output:
        model.save_pretrained(run.output)


if __name__ == "__main__":
    main()
