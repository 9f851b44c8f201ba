"""Time steps that train LoRA adapters over quantised layers, beside the same over frozen fp32 ones.

Bytes are those of the converted weights and of the whole model, as shares of fp32's.
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from models import Job, language_job
from turns import ratio, seconds, take_turns

import stoker
from stoker.quant import quantize_frozen
from stoker.tree import tree_bytes

FORMATS = ["q8_0", "nf4"]


def gpt2(rows: int, length: int, width: int = 768) -> Job:
    """distilgpt2's blocks. The vocabulary is small, since the tied head is not converted."""
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": width, "n_head": width // 64, "n_layer": 6, "vocab_size": 1000}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    return language_job(GPT2LMHeadModel(config), [(rows, length)], 1000)


def llama(rows: int, length: int) -> Job:
    """With rows that do not end where blocks do."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 1000, "intermediate_size": 2731, "num_attention_heads": 10}
    config = LlamaConfig(**sizes, num_hidden_layers=3, vocab_size=1000, use_cache=False)
    return language_job(LlamaForCausalLM(config), [(rows, length)], 1000)


JOBS: dict[str, Callable[[], Job]] = {
    "gpt2-512": partial(gpt2, 4, 128),
    "gpt2-32": partial(gpt2, 1, 32),
    "llama-512": partial(llama, 4, 128),
    "llama-32": partial(llama, 1, 32),
    "narrow-512": partial(gpt2, 4, 128, width=128),
}


def stepper(model: Any, job: Job, dtype: str) -> Callable[[], object]:
    from peft import LoraConfig, get_peft_model

    is_gpt2 = model.config.model_type == "gpt2"
    targets = ["c_attn"] if is_gpt2 else ["q_proj", "v_proj"]
    model = get_peft_model(model, LoraConfig(target_modules=targets, fan_in_fan_out=is_gpt2))
    optimizer = stoker.FusedAdamW([each for each in model.parameters() if each.requires_grad])
    config = stoker.AcceleratorConfig(dtype=dtype, verbose=False)
    accelerator = stoker.Accelerator(model, optimizer, config=config, device="cpu")
    return lambda: accelerator.step(job.batches[0], job.loss)


def byte_shares(plain: torch.nn.Module, quantized: torch.nn.Module) -> tuple[float, float]:
    before, after = plain.state_dict(), quantized.state_dict()
    gone = [before[name] for name in before.keys() - after.keys()]
    come = [after[name] for name in after.keys() - before.keys()]
    whole = [tree_bytes([*model.parameters(), *model.buffers()]) for model in (quantized, plain)]
    return tree_bytes(come) / tree_bytes(gone), whole[0] / whole[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--dtype", default="fp32", help="of all three steps' products")
    parser.add_argument("--seconds", type=float, default=5.0, help="for each job")
    arguments = parser.parse_args()

    columns = [f"{name} {what}" for what in ("time", "bytes", "model") for name in FORMATS]
    print(f"{'job':12}{'plain ms':>9}" + "".join(f"{column:>12}" for column in columns))
    for name in arguments.jobs:
        torch.manual_seed(0)
        job = JOBS[name]()
        plain = job.model.requires_grad_(False)
        models = [quantize_frozen(copy.deepcopy(plain), format) for format in FORMATS]
        weights, wholes = zip(*(byte_shares(plain, model) for model in models), strict=True)
        steps = [stepper(model, job, arguments.dtype) for model in (plain, *models)]
        full, *packed = take_turns([partial(seconds, step) for step in steps], arguments.seconds)
        ratios = [*(ratio(times, full) for times in packed), *weights, *wholes]
        print(
            f"{name:12}{statistics.median(full) * 1000:9.1f}"
            + "".join(f"{value:12.3f}" for value in ratios),
            flush=True,
        )


if __name__ == "__main__":
    main()
