"""The fine-tuning example, on a tiny local model, and its benchmark."""

import os
import re
import subprocess
import sys

from support import ROOT
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast


def run_offline(script, *arguments):
    command = [sys.executable, ROOT / script, *arguments]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def save_tiny_model(folder):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    # The head is frozen, so it must start wide enough for a confident prediction.
    sizes = {"n_embd": 64, "n_head": 2, "n_layer": 1, "vocab_size": 256, "initializer_range": 0.2}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)


def test_the_examples_validation_loss_falls(tmp_path):
    save_tiny_model(tmp_path / "model")
    output = run_offline(
        "examples/python/finetune.py",
        *("--config", ROOT / "examples/python/finetune.yaml", "--model", tmp_path / "model"),
        *("--text", ROOT / "README.md", "--context", "16", "--output", tmp_path / "adapters"),
    )
    before, after = map(float, re.search(r"loss: (\S+) at first, (\S+) after 60", output).groups())
    assert after < 0.9 * before
    assert "with nf4 layers" in output
    assert (tmp_path / "adapters/adapter_model.safetensors").exists()


def test_the_benchmark_runs():
    output = run_offline("benchmarks/quantized.py", "--jobs", "narrow-512", "--seconds", "0")
    assert re.search(r"narrow-512.* 0\.266 +0\.141 ", output)
