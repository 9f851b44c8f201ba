"""Tiny models of Transformers, built from configs."""

import torch
from offline import import_offline

WORDS = 50
SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
TEXT = {"vocab_size": WORDS, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}


def library(name):
    import_offline("peft")
    return import_offline(name)


def tiny(kind, seed=0, **options):
    transformers = library("transformers")
    torch.manual_seed(seed)
    model = getattr(transformers, kind)
    own = {
        "GPT2": TEXT | {"n_positions": 16},
        "ViT": {"image_size": 16, "patch_size": 8},
        "Mixtral": TEXT | {"num_key_value_heads": 2, "num_local_experts": 12},
    }
    family = model.config_class.__name__.removesuffix("Config")
    return model(model.config_class(**SMALL | own.get(family, TEXT) | options))


def save_tokenizer(folder, **options):
    """Of 256 bytes, and then any special tokens."""
    tokenizers = library("tokenizers")
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    numbers = {letter: number for number, letter in enumerate(letters)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    fast = library("transformers").PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options)
    fast.save_pretrained(folder)


def save_chat_model(folder):
    template = (
        "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    save_tokenizer(folder, eos_token="<end>", pad_token="<end>", chat_template=template)
    # A frozen head must start wide enough for a confident prediction.
    options = {"vocab_size": 257, "initializer_range": 0.2, "num_hidden_layers": 2}
    tiny("LlamaForCausalLM", **options).save_pretrained(folder)


def with_lora(model, name="default", **options):
    peft = library("peft")
    usual = {"target_modules": "all-linear", "r": 2, "init_lora_weights": False}
    is_transposed = type(model).__name__.startswith("GPT2")
    config = peft.LoraConfig(**usual | options, fan_in_fan_out=is_transposed)
    return peft.get_peft_model(model, config, name)


def rows(count):
    ids = torch.randint(1, WORDS, (count, 8), generator=torch.Generator().manual_seed(5))
    return [{"input_ids": row, "labels": row} for row in ids]


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=torch.arange(1, 17).view(2, 8)).logits
