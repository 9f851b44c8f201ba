"""The examples, on tiny local models."""

import os
import re
import signal
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
import torch
from jobs import ENVIRONMENT, free_port
from pretrained import save_chat_model, save_tokenizer, tiny
from safetensors.torch import load_file
from support import BUILD, ROOT
from transformers import GPT2Config, GPT2LMHeadModel

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples/python"
METRICS = r"accuracy (\S+) and loss (\S+)"
OFFLINE = os.environ | {"HF_HUB_OFFLINE": "1"}


def run(*command, **environment):
    result = subprocess.run(
        command, env=OFFLINE | environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def kill_at(folder, pattern, command):
    """As soon as a file in `folder` matches."""
    with subprocess.Popen(command, env=OFFLINE, stdout=subprocess.DEVNULL) as process:
        while not list(folder.glob(pattern)):
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.02)
        process.kill()
    assert process.returncode == -signal.SIGKILL


def numbers(pattern, text):
    return [float(number) for number in re.search(pattern, text).groups()]


@pytest.fixture
def tiny_model(tmp_path):
    save_tokenizer(folder := tmp_path / "pretrained")
    # A frozen head must start wide enough for a confident prediction.
    sizes = {"n_embd": 64, "n_head": 2, "n_layer": 4, "vocab_size": 256, "initializer_range": 0.2}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)
    return folder


@pytest.fixture
def text(tmp_path):
    whole = "\n".join(topics.values())[:12_000]
    (tmp_path / "text").write_text(whole, encoding="ascii", errors="ignore")
    return tmp_path / "text"


def test_adapters_over_a_quantised_base_lower_the_validation_loss(tiny_model, text, tmp_path):
    output = run(
        *(sys.executable, EXAMPLES / "finetune.py", "--config", EXAMPLES / "finetune.yaml"),
        *("--model", tiny_model, "--text", text, "--context", "16", "--output", tmp_path / "out"),
    )
    before, after = numbers(r"loss: (\S+) at first, (\S+) after 60", output)
    assert after < 0.9 * before
    assert "with nf4 layers" in output
    assert (tmp_path / "out/adapter_model.safetensors").exists()


def test_a_run_in_half_the_memory_is_killed_resumed_and_loaded_by_transformers(
    tiny_model, text, tmp_path
):
    command = [sys.executable, EXAMPLES / "within_budget.py", "--model", tiny_model]
    command += ["--text", text, "--output", tmp_path / "out", "--updates", "100"]
    kill_at(tmp_path, "out/run/checkpoints/update-*0/manifest.json", command)

    output = run(*command)
    assert re.search(r"update-000000\d0", output), "it did not resume"
    before, after, loaded = numbers(r"loss: (\S+) at first, (\S+) at the end, (\S+) as", output)
    assert after < 0.9 * before
    # The loaded model is scored in fp32, and so was the run unless it had a GPU.
    assert loaded == pytest.approx(after, abs=2e-2 if torch.cuda.is_available() else 2e-4)


def test_a_chat_model_under_a_budget_is_killed_and_ends_as_the_plain_run(tmp_path):
    save_chat_model(base := tmp_path / "pretrained")
    command = [sys.executable, EXAMPLES / "chat.py", "--model", base, "--output"]
    run(*command, tmp_path / "plain", "--plain")
    command += [tmp_path / "ours", "--budget", "100MiB"]  # TRL's loss has a buffer of over 200 MiB.
    kill_at(tmp_path, "ours/checkpoint-10", command)
    output = run(*command)
    assert "the budget of 100.00 MiB" in output
    assert 0 < output.count("'loss'") < 4, "it did not resume"

    folders = base, tmp_path / "plain/model", tmp_path / "ours/model"
    first, plain, ours = (
        torch.cat([each.flatten() for each in load_file(folder / "model.safetensors").values()])
        for folder in folders
    )
    assert (ours - plain).norm() < 1e-3 * (plain - first).norm()


def test_a_text_classifier_reaches_the_plain_runs_metrics(tmp_path):
    save_tokenizer(folder := tmp_path / "pretrained", pad_token="<pad>")
    tiny("BertModel", vocab_size=257).save_pretrained(folder)
    command = [sys.executable, EXAMPLES / "classify_text.py", "--model", folder]
    plain, ours = (
        numbers(METRICS, run(*command, "--output", tmp_path / "out", *flags))
        for flags in (["--plain"], [])
    )
    assert ours == pytest.approx(plain, abs=2e-4)


def test_an_image_classifier_learns_under_lightning(tmp_path):
    output = run(
        *(sys.executable, EXAMPLES / "classify_images.py", "--output", tmp_path),
        *("--model", "test_resnet", "--no-pretrained"),
    )
    assert 0.5 < numbers(METRICS, output)[0] <= 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_digits_are_learnt_with_an_ema_and_swa(ranks, tmp_path):
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    output = run(
        *(sys.executable, *launch * (ranks > 1), EXAMPLES / "digits.py", "--epochs", "5"),
        *("--model", "test_resnet", "--no-pretrained", "--run-dir", tmp_path / "run"),
        **ENVIRONMENT,
    )
    assert output.count("test accuracy") == 1
    accuracies = numbers(r"accuracy: (\S+) for SWA's mean, (\S+) for", output)
    assert all(0.5 < accuracy <= 1 for accuracy in accuracies)


def test_weights_go_from_python_to_cpp_and_back(text, tmp_path):
    python, cpp = (
        [sys.executable, EXAMPLES / "shakespeare.py"],
        [BUILD / "examples/cpp/shakespeare"],
    )
    loaded, last = [], None
    for turn, (program, name) in enumerate(
        [(python, "a.pt"), (cpp, "b.safetensors"), (python, "c.pt")]
    ):
        output = run(
            *program, "--text", text, "--updates", "15", "--save", tmp_path / name, *loaded
        )
        (loss,) = numbers(r"held-out loss: (\S+)", output)
        if turn > 0:
            assert numbers(r"as loaded: (\S+)", output) == [pytest.approx(last, abs=1e-4)]
            assert loss < last
        loaded, last = ["--load", tmp_path / name], loss
