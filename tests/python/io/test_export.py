"""Exported runs, as PEFT, Transformers and diffusers load them."""

import copy
import json
import socket

import pytest
import torch
from pretrained import library, logits, rows, tiny, with_lora
from runs import quiet
from safetensors.torch import load_file
from support import accelerate, assert_identical, small_mlp
from torch.utils.data import DataLoader

import stoker
from stoker._formats import offline
from stoker.cli import main

pytestmark = pytest.mark.slow


def fit(model, run_dir, **options):
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    batches = DataLoader(rows(8), 4)
    trainer = stoker.Trainer(
        model, optimizer, batches, run_dir=run_dir, config=quiet(), device="cpu", **options
    )
    trainer.fit()
    return model


def export(*arguments):
    assert main(["export", *map(str, arguments)]) == 0


def whole(folder):
    auto = library("transformers").AutoModelForCausalLM
    model, info = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


def assert_same_function(ours, expected):
    torch.testing.assert_close(logits(ours), logits(expected), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("GPT2LMHeadModel", {"task_type": "CAUSAL_LM"}),
        ("LlamaForCausalLM", {"modules_to_save": ["lm_head"], "use_dora": True}),
        ("MixtralForCausalLM", {"target_modules": ["q_proj"], "init_lora_weights": "pissa"}),
    ],
)
def test_an_adapter_is_what_peft_saves_and_merges_into_what_transformers_loads(
    kind, options, tmp_path
):
    tiny(kind).save_pretrained(tmp_path / "base")
    model = fit(with_lora(whole(tmp_path / "base"), **options), tmp_path / "run")
    export(tmp_path / "run", tmp_path / "lora-1.5")
    model.save_pretrained(tmp_path / "theirs")
    ours, theirs = (
        tmp_path / name / "adapter_model.safetensors" for name in ("lora-1.5", "theirs")
    )
    assert_identical(load_file(ours), load_file(theirs))
    configs = [json.loads((f.parent / "adapter_config.json").read_text()) for f in (ours, theirs)]
    for config in configs:
        config["target_modules"].sort()
    assert configs[0] == configs[1]
    loaded = library("peft").PeftModel.from_pretrained(whole(tmp_path / "base"), ours.parent)
    assert_same_function(loaded, model)

    generator = torch.get_rng_state()
    export(tmp_path / "run", tmp_path / "merged", "--merge")
    assert_identical(torch.get_rng_state(), generator)
    assert_same_function(whole(tmp_path / "merged"), model)


def test_files_and_the_emas_adapter(tmp_path):
    model = with_lora(tiny("GPT2LMHeadModel"))
    fit(model, tmp_path, ema=(ema := stoker.EMA(model, 0.9)))
    for name in ("all.pt", "lora.safetensors", "out/model.safetensors"):
        export(tmp_path, tmp_path / name)
    assert_identical(torch.load(tmp_path / "all.pt"), dict(model.state_dict()))
    adapter = library("peft").get_peft_model_state_dict
    assert_identical(load_file(tmp_path / "lora.safetensors"), adapter(model))
    model.config.save_pretrained(tmp_path / "out")
    assert_same_function(whole(tmp_path / "out"), model)

    export(tmp_path, tmp_path / "ema", "--ema")
    export(tmp_path, tmp_path / "merged", "--ema", "--merge")
    with ema.average_parameters():
        assert_identical(load_file(tmp_path / "ema/adapter_model.safetensors"), adapter(model))
        assert_same_function(whole(tmp_path / "merged"), model)


def test_several_adapters_have_a_folder_each_and_the_active_one_is_merged(tmp_path):
    peft, model = library("peft"), with_lora(tiny("LlamaForCausalLM"))
    model.add_adapter("b", peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    model.set_adapter("b")
    fit(model, tmp_path)
    export(tmp_path, tmp_path / "out")
    export(tmp_path, tmp_path / "merged", "--merge")
    assert_same_function(whole(tmp_path / "merged"), model)
    for name, folder in {"default": "out", "b": "out/b"}.items():
        model.set_adapter(name)
        loaded = peft.PeftModel.from_pretrained(tiny("LlamaForCausalLM"), tmp_path / folder)
        assert_same_function(loaded, model)
    with pytest.raises(ValueError, match="export them to a folder"):
        stoker.export_weights(tmp_path, tmp_path / "one.safetensors")
    with pytest.raises(ValueError, match=r"holds adapter_config\.json"):
        stoker.export_weights(tmp_path, tmp_path / "out", merge=True)


@pytest.mark.parametrize("kind", ["GPT2LMHeadModel", "LlamaForCausalLM"])
def test_a_quantised_base_is_merged_as_it_computed(kind, tmp_path):
    base = stoker.quant.quantize_frozen(tiny(kind).requires_grad_(False), "nf4")
    model = fit(with_lora(base), tmp_path)
    export(tmp_path, tmp_path / "merged", "--merge")
    assert_same_function(whole(tmp_path / "merged"), model)


def test_a_bf16_base_stays_bf16(tmp_path):
    accelerate(model := with_lora(tiny("LlamaForCausalLM").bfloat16()), dtype=None).save(tmp_path)
    export(tmp_path, tmp_path / "merged", "--merge")
    assert_identical(whole(tmp_path / "merged").state_dict(), model.merge_and_unload().state_dict())


def test_an_adapter_that_transformers_holds_itself_and_a_prompt(tmp_path):
    peft, held = library("peft"), tiny("LlamaForCausalLM")
    held.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    prompted = peft.get_peft_model(tiny("LlamaForCausalLM"), config)
    for name, model in {"held": held, "prompted": prompted}.items():
        fit(model, tmp_path / name)
        export(tmp_path / name, tmp_path / name / "out")
        loaded = peft.PeftModel.from_pretrained(tiny("LlamaForCausalLM"), tmp_path / name / "out")
        assert_same_function(loaded, model)
    export(tmp_path / "held", tmp_path / "merged", "--merge")
    assert_same_function(whole(tmp_path / "merged"), held)
    with pytest.raises(ValueError, match="cannot merge PROMPT_TUNING"):
        stoker.export_weights(tmp_path / "prompted", tmp_path / "none", merge=True)
    assert not (tmp_path / "none").exists()


def test_resized_embeddings_go_with_the_adapter(tmp_path):
    tiny("LlamaForCausalLM").save_pretrained(tmp_path / "base")

    def resized():
        (base := whole(tmp_path / "base")).resize_token_embeddings(60, mean_resizing=False)
        return base

    model = fit(with_lora(resized()), tmp_path / "run")
    export(tmp_path / "run", tmp_path / "out")
    loaded = library("peft").PeftModel.from_pretrained(resized(), tmp_path / "out")
    assert_same_function(loaded, model)


def test_an_adapter_of_any_module_is_exported_and_what_it_lacks_is_told(tmp_path):
    base = small_mlp()
    model = with_lora(copy.deepcopy(base), target_modules=["0"])
    accelerate(model).save(tmp_path)
    export(tmp_path, tmp_path / "out")
    loaded = library("peft").PeftModel.from_pretrained(base, tmp_path / "out")
    assert_identical(loaded.state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="class is not one of Transformers'"):
        stoker.export_weights(tmp_path, tmp_path / "merged", merge=True)
    model.get_base_model()[3].bias.requires_grad_()
    accelerate(model).save(tmp_path)
    with pytest.warns(UserWarning, match=r"in no adapter, such as '.*3\.bias'"):
        export(tmp_path, tmp_path / "out")


def test_a_whole_model_gives_a_folder_for_from_pretrained(tmp_path):
    model = tiny("MixtralForCausalLM")
    model.generation_config.max_new_tokens = 7
    fit(model, tmp_path / "run")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/tokenizer.json").write_text("mine")
    export(tmp_path / "run", tmp_path / "out")
    assert_identical((loaded := whole(tmp_path / "out")).state_dict(), model.state_dict())
    assert loaded.generation_config.max_new_tokens == 7
    assert (tmp_path / "out/tokenizer.json").read_text() == "mine"
    with pytest.raises(ValueError, match="no PEFT adapter to merge"):
        stoker.export_weights(tmp_path / "run", tmp_path / "out", merge=True)

    class Own(type(model)):
        pass

    vae = library("diffusers").AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    for name, saved in {"own": Own(model.config), "vae": vae}.items():
        accelerate(saved).save(tmp_path / name)
        export(tmp_path / name, tmp_path / name / "out")
        loaded = type(saved).from_pretrained(tmp_path / name / "out")
        assert_identical(loaded.state_dict(), saved.state_dict())


def test_no_credential_is_recorded_or_exported(tmp_path):
    peft = library("peft")
    needed = {"pad_token": "<pad>", "tokenizer_class": "Mine", "label2id": {"key": 0, "token": 1}}
    base = tiny("LlamaForCausalLM", mine=needed | {"stores": [{"api_key": "hush-1"}]})
    base.config.name_or_path = "s3://me:hush-2@bucket/base"
    base.generation_config.use_auth_token = "hush-3"
    login = {"token": "hush-4", "proxies": {"https": "http://me:hush-5@localhost"}}
    config = peft.PromptTuningConfig(
        task_type="CAUSAL_LM",
        num_virtual_tokens=3,
        prompt_tuning_init="TEXT",
        prompt_tuning_init_text="a",
        tokenizer_name_or_path="words",
        tokenizer_kwargs=login | {"note": "hf_" + "hush" * 9},
        inference_mode=True,  # Loads no tokenizer.
    )
    (model := peft.get_peft_model(base, config)).prompt_encoder.requires_grad_()
    accelerate(model).save(tmp_path / "prompted")
    accelerate(base.requires_grad_()).save(tmp_path / "whole")
    for name in ("prompted", "whole"):
        export(tmp_path / name, tmp_path / name / "out")
    assert not [file for file in tmp_path.rglob("*.json") if "hush" in file.read_text()]
    exported = peft.PeftConfig.from_pretrained(tmp_path / "prompted/out")
    assert (exported.num_virtual_tokens, exported.tokenizer_name_or_path) == (3, "words")
    exported = whole(tmp_path / "whole/out").config
    assert (exported.pad_token_id, exported.mine) == (0, needed | {"stores": [{}]})
    assert config.tokenizer_kwargs["token"] == "hush-4"


@pytest.fixture
def no_network(monkeypatch):
    def refuse(*arguments, **_):
        pytest.fail(f"reached for {arguments}")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


@pytest.mark.usefixtures("no_network")
@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({}, "XLORA", "cannot merge XLORA"),
        ({}, "SHADOW", "cannot merge SHADOW"),
        ({"backbone": "a/b"}, "LORA", "backbone='a/b'"),
        ({"vision": {"architecture": "hf-hub:a/b"}}, "LORA", "architecture='hf-hub:a/b'"),
        ({"model_args": {"checkpoint_path": "a"}}, "LORA", "checkpoint_path='a'"),
    ],
)
def test_merging_refuses_what_would_be_read_from_elsewhere(options, kind, message, tmp_path):
    model = with_lora(tiny("LlamaForCausalLM", **options))
    config = model.peft_config["default"]
    recorded = config.to_dict() | {"peft_type": kind}
    config.to_dict = lambda: recorded
    accelerate(model).save(tmp_path)
    with pytest.raises(ValueError, match=message):
        stoker.export_weights(tmp_path, tmp_path / "merged", merge=True)
    assert not (tmp_path / "merged").exists()


def test_a_backbone_that_the_config_describes_is_no_outside_source():
    config = library("transformers").DetrConfig()
    assert not [*offline.outside_sources(json.loads(config.to_json_string()))]


@pytest.mark.usefixtures("no_network")
def test_the_hub_is_offline_while_a_model_is_built(tmp_path, monkeypatch):
    hub = library("huggingface_hub")
    accelerate(model := tiny("LlamaForCausalLM")).save(tmp_path)
    api = hub.HfApi(endpoint="http://localhost", token=False)
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(type(model), "post_init", lambda _: api.repo_exists("a/b"))
    with pytest.raises(ValueError, match="needs the Hub"):
        stoker.export_weights(tmp_path, tmp_path / "out")
    assert not hub.is_offline_mode()


def test_an_adapter_is_not_put_beside_a_model(tmp_path):
    accelerate(with_lora(tiny("LlamaForCausalLM"))).save(tmp_path)
    export(tmp_path, tmp_path / "out", "--merge")
    with pytest.raises(ValueError, match=r"holds config\.json"):
        stoker.export_weights(tmp_path, tmp_path / "out")
    assert not [*(tmp_path / "out").glob("adapter*")]


def test_another_pretrained_base_is_refused_even_with_no_seed(tmp_path):
    def run(base, seed, epochs):
        torch.manual_seed(2**60 + seed)
        auto = library("transformers").AutoModelForSequenceClassification
        model = with_lora(auto.from_pretrained(tmp_path / base), task_type="SEQ_CLS")
        fit(model, tmp_path / "run", epochs=epochs, forward_fn=lambda m, b: m(b["labels"])[0].sum())

    for seed, name in enumerate("ab"):
        tiny("LlamaForCausalLM", seed).save_pretrained(tmp_path / name)
    run("a", 1, epochs=1)
    run("a", 2, epochs=2)  # Its frozen head is new, and random.
    with pytest.raises(ValueError, match="different base"):
        run("b", 3, epochs=3)
