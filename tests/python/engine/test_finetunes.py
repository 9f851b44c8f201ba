"""Library models on padded batches, on which Stoker skips work, against PyTorch in float64."""

import copy

import pytest
import torch
from support import accelerate, assert_identical, assert_near, snapshot

pytestmark = pytest.mark.slow

WORDS, ROWS, LENGTH = 4099, 4, 50


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    tokens = {"vocab_size": WORDS, "bos_token_id": 0, "eos_token_id": 0}
    config = GPT2Config(n_embd=64, n_layer=2, n_head=2, use_cache=False, **tokens, **no_dropout)
    return GPT2LMHeadModel(config)


def llama_with_lora():
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 200, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=WORDS, use_cache=False, **sizes, **heads)
    lora = LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(LlamaForCausalLM(config), lora)


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 64, "d_kv": 32, "d_ff": 100, "num_layers": 1, "num_heads": 2}
    return T5ForConditionalGeneration(
        T5Config(
            vocab_size=WORDS, dropout_rate=0, decoder_start_token_id=0, use_cache=False, **sizes
        )
    )


def batch_of(layout):
    ids, place = torch.randint(1, WORDS, (ROWS, LENGTH)), torch.arange(LENGTH)
    lengths = torch.tensor([[LENGTH], [31], [17], [9]])
    if layout == "packed":  # Two texts a row, each with a prompt that does not count.
        places = torch.where(place < lengths, place, place - lengths)
        return {"input_ids": ids, "position_ids": places, "labels": ids.where(places > 4, -100)}
    real = place < lengths if layout == "right" else place >= LENGTH - lengths
    counted = real & real.roll(1, 1)
    return {"input_ids": ids * real, "attention_mask": real, "labels": ids.where(counted, -100)}


def loss_of(model, batch):
    return model(**batch).loss


def losses_and_gradients(model, batch):
    """With each layer's output gradient, as a hook sees it."""
    seen = []
    layers = [layer for layer in model.modules() if "Norm" in type(layer).__name__]
    hooks = [
        layer.register_full_backward_hook(lambda _, _in, out: seen.append(out[0].clone()))
        for layer in layers[1:]
    ]
    loss = loss_of(model, batch)
    loss.backward()
    for hook in hooks:
        hook.remove()
    return [loss.detach(), *seen, *(each.grad for each in model.parameters() if each.requires_grad)]


@pytest.mark.parametrize(
    ("make", "layout"),
    [
        *(
            (make, layout)
            for make in (gpt2, llama_with_lora)
            for layout in ("right", "left", "packed")
        ),
        (t5, "right"),
        (t5, "left"),
    ],
)
def test_the_loss_and_gradients(make, layout):
    model, batch = make(), batch_of(layout)
    expected = losses_and_gradients(copy.deepcopy(model).double(), batch)
    with accelerate(model).scope():
        ours = losses_and_gradients(model, batch)
    for got, wanted in zip(ours, expected, strict=True):
        assert_near(got, wanted, 5e-6)


@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_what_is_not_finite_in_the_padding_alone_skips_the_update(special):
    model, batch = gpt2(), batch_of("right")
    noise = torch.zeros(ROWS, LENGTH, 1)
    noise[-1, -1] = special
    model.transformer.h[-1].mlp.c_fc.register_forward_hook(lambda _, _in, output: output + noise)
    loss_of(model, batch).backward()
    assert model.transformer.h[-1].mlp.c_proj.weight.grad.isnan().any()
    model.zero_grad()

    before, accelerator = snapshot(model), accelerate(model)
    with pytest.warns(UserWarning, match="skipped an update"):
        accelerator.step(batch, loss_of)
    assert accelerator.updates == 0
    assert_identical(snapshot(model), before)
