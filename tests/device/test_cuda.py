"""What needs the real thing: CUPTI, a script's own CUDA graphs, and cuDNN under library models."""

import copy
import json

import pytest
import timm
import torch
import transformers
from devices import DEVICE, accelerate, assert_close, on_cpu, waits
from language import Language, padded
from peft import LoraConfig, get_peft_model
from support import classify, labelled, small_mlp
from torch import nn, optim
from torch.utils._pytree import tree_map

import stoker


def test_a_trace_has_stokers_kernels_on_the_gpu(tmp_path):
    model = small_mlp()
    accelerator = accelerate(model, optim.AdamW(model.parameters()))
    with stoker.profile_training(2, tmp_path / "trace.json", warmup_steps=1) as trace:
        for batch in labelled(3):
            accelerator.step(batch, classify)
            trace.step()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    kernels = [event["name"] for event in events if event.get("cat") == "kernel"]
    assert sum("Update<stoker::rules::AdamW>" in name for name in kernels) == 2


def test_a_script_may_capture_its_whole_step_under_enable():
    batches = [tree_map(lambda each: each.to(DEVICE), batch) for batch in padded([40] * 4)]

    def trained():
        model, static = Language().to(DEVICE), copy.deepcopy(batches[0])
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)

        def step():
            optimizer.zero_grad()
            model(**static).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(2):
                step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        for batch in batches:
            tree_map(torch.Tensor.copy_, static, batch)
            graph.replay()
        return on_cpu(model)

    with stoker.enable() as enabled:
        ours = trained()
    assert_close(ours, trained())
    assert enabled.report().ops["optimizer_step"].taken == 3


def texts():
    batches = padded([64, 47, 64], words=8_003)
    return [
        {"input_ids": each["ids"], "attention_mask": each["labels"] >= 0, "labels": each["labels"]}
        for each in batches
    ]


def of_transformers(kind, config, **sizes):
    config = config(vocab_size=8_003, bos_token_id=0, eos_token_id=0, use_cache=False, **sizes)
    return kind(config), texts(), lambda model, batch: model(**batch).loss


def gpt2():
    sizes = {"n_embd": 64, "n_head": 2, "n_layer": 2}
    return of_transformers(transformers.GPT2LMHeadModel, transformers.GPT2Config, **sizes)


SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}


def bert():
    return of_transformers(transformers.BertForMaskedLM, transformers.BertConfig, **SIZES)


def lora():
    model, *rest = of_transformers(transformers.LlamaForCausalLM, transformers.LlamaConfig, **SIZES)
    return get_peft_model(model, LoraConfig(target_modules="all-linear")), *rest


def t5():
    sizes = {"d_model": 64, "d_ff": 96, "num_layers": 2, "decoder_start_token_id": 0}
    return of_transformers(transformers.T5ForConditionalGeneration, transformers.T5Config, **sizes)


def resnet():
    return timm.create_model("test_resnet", num_classes=5), labelled(3, (16, 3, 64, 64)), classify


def lstm():
    def forward(model, batch):
        return nn.functional.cross_entropy(model(batch[0])[0][:, -1], batch[1])

    return nn.LSTM(12, 33, 2, batch_first=True), labelled(3, (8, 9, 12)), forward


@pytest.mark.parametrize("dtype", [None, "auto"])
@pytest.mark.parametrize("job", [gpt2, bert, lora, t5, resnet, lstm])
def test_library_models_train_as_in_a_plain_loop(job, dtype):
    model, batches, forward = job()
    plain, expected = copy.deepcopy(model).to(DEVICE), []
    batches = tree_map(lambda each: each.to(DEVICE), batches)

    def optimizer_of(model):
        return optim.SGD([each for each in model.parameters() if each.requires_grad], 0.01)

    torch.manual_seed(0)
    optimizer = optimizer_of(plain)
    for batch in batches:
        with (
            waits() as plain_waits,
            torch.autocast("cuda", enabled=bool(dtype), dtype=torch.bfloat16),
        ):
            loss = forward(plain, batch)
        loss.backward()
        expected.append([loss.item(), nn.utils.clip_grad_norm_(plain.parameters(), 1e9).item()])
        optimizer.step()
        optimizer.zero_grad()

    torch.manual_seed(0)
    config = stoker.AcceleratorConfig(dtype=dtype) if dtype else None
    accelerator = stoker.Accelerator(model, optimizer_of(model), config=config)
    for batch, wanted in zip(batches, expected, strict=True):
        with waits() as seen:
            loss = accelerator.step(batch, forward)
        assert [loss.item(), accelerator.grad_norm] == pytest.approx(
            wanted, rel=3e-2 if dtype else 3e-3
        )
    assert len(seen) <= len(plain_waits) + 1, seen
    assert "failed check" not in accelerator.report().features
