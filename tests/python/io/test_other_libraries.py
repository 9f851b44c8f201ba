"""`load_weights` on what Transformers, diffusers, PEFT and Lightning really write."""

import argparse
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from pretrained import library, logits, tiny, with_lora
from safetensors.torch import load_file, save_file
from support import assert_identical, labelled, small_mlp, snapshot
from torch import nn

import stoker

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("shard_size", ["8KB", "1GB"])
@pytest.mark.parametrize(
    "kind", ["ViTForImageClassification", "GPTNeoXForCausalLM", "MixtralForCausalLM"]
)
def test_a_folder_with_other_names_than_the_live_model(kind, shard_size, tmp_path):
    (saved := tiny(kind)).save_pretrained(tmp_path, max_shard_size=shard_size)
    stored = {key for file in tmp_path.glob("*.safetensors") for key in load_file(file)}
    assert stored - saved.state_dict().keys()
    parameters = [*(fresh := tiny(kind, seed=1)).parameters()]
    assert stoker.load_weights(fresh, tmp_path) == ([], [])
    assert_identical(fresh.state_dict(), saved.state_dict())
    assert all(a is b for a, b in zip(fresh.parameters(), parameters, strict=True))

    stoker.save_weights(saved, tmp_path / "live.safetensors")
    stoker.load_weights(fresh := tiny(kind, seed=1), tmp_path / "live.safetensors")
    assert_identical(fresh.state_dict(), saved.state_dict())


def test_a_folder_that_lacks_an_expert_changes_nothing(tmp_path):
    tiny("MixtralForCausalLM").save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    before = snapshot(model := tiny("MixtralForCausalLM", seed=1))
    for lost in ("experts.3.w1", "experts.3."):
        save_file(
            {k: v for k, v in stored.items() if lost not in k}, tmp_path / "model.safetensors"
        )
        with pytest.raises(ValueError, match=r"experts\.(gate_up|down)_proj"):
            stoker.load_weights(model, tmp_path)
        assert_identical(snapshot(model), before)


def test_a_base_models_folder_with_old_buffers_loads_as_from_pretrained_does(tmp_path):
    (saved := tiny("GPT2Model")).save_pretrained(tmp_path)
    old = load_file(tmp_path / "model.safetensors") | {"h.0.attn.bias": torch.ones(1, 1, 16, 16)}
    save_file(old, tmp_path / "model.safetensors")
    model = tiny("GPT2LMHeadModel", seed=1)
    assert stoker.load_weights(model, tmp_path) == ([], [])
    assert_identical(model.transformer.state_dict(), saved.state_dict())
    classifier = tiny("GPT2ForSequenceClassification")
    assert stoker.load_weights(classifier, tmp_path, strict=False) == (["score.weight"], [])


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "10KB"}, {"safe_serialization": False}])
def test_a_diffusers_folder(options, tmp_path):
    kind = library("diffusers").AutoencoderKL
    saved, fresh = (kind(block_out_channels=(8,), norm_num_groups=4) for _ in range(2))
    saved.save_pretrained(tmp_path, **options)
    assert stoker.load_weights(fresh, tmp_path) == ([], [])
    assert_identical(fresh.state_dict(), saved.state_dict())


def over_one_base(seed, name="default", **options):
    base = tiny("LlamaForCausalLM")
    torch.manual_seed(seed)
    model = with_lora(base, name, modules_to_save=["norm"], **options)
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter, std=0.3)
    return model


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_an_adapters_folder_or_file(options, tmp_path):
    (saved := over_one_base(1, **options)).save_pretrained(tmp_path)
    for path, name in [(tmp_path, "default"), (tmp_path / "adapter_model.safetensors", "mine")]:
        model = over_one_base(2, name, **options)
        assert stoker.load_weights(model, path) == ([], [])
        assert_identical(logits(model), logits(saved))


def test_several_adapters_and_a_prompt(tmp_path):
    peft = library("peft")

    def with_two(seed):
        model = over_one_base(seed)
        model.add_adapter("b", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
        return model

    def prompted(seed):
        base = tiny("LlamaForCausalLM")
        torch.manual_seed(seed)
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        return peft.get_peft_model(base, config)

    for make in (with_two, prompted):
        (saved := make(1)).save_pretrained(tmp_path / make.__name__)
        model = make(2)
        assert stoker.load_weights(model, tmp_path / make.__name__) == ([], [])
        assert_identical(model.state_dict(), saved.state_dict())


def test_an_adapter_that_does_not_fit_changes_nothing(tmp_path):
    over_one_base(1, target_modules=["q_proj"]).save_pretrained(tmp_path)
    for model, message in [
        (tiny("LlamaForCausalLM"), "the model has none"),
        (over_one_base(2, target_modules=["q_proj"], r=3), "lora_A.* shape"),
        (over_one_base(2, target_modules=["q_proj"], lora_alpha=3), "lora_alpha=8"),
        (over_one_base(2, target_modules=["q_proj", "v_proj"]), "missing keys: .*v_proj"),
        (over_one_base(2, target_modules=["v_proj"]), "unexpected keys: .*q_proj"),
    ]:
        before = snapshot(model)
        with pytest.raises(ValueError, match=message):
            stoker.load_weights(model, tmp_path)
        assert_identical(snapshot(model), before)


def test_a_plain_model_takes_the_weights_beside_an_adapter(tmp_path):
    over_one_base(1).save_pretrained(tmp_path)
    (saved := tiny("LlamaForCausalLM")).save_pretrained(tmp_path)
    model = tiny("LlamaForCausalLM", seed=1)
    assert stoker.load_weights(model, tmp_path) == ([], [])
    assert_identical(model.state_dict(), saved.state_dict())


@pytest.mark.parametrize(
    ("theirs", "fitting", "other"),
    [("pissa", "pissa", True), ("olora", "olora", "pissa"), (True, "gaussian", "olora")],
)
def test_an_adapter_needs_the_base_that_its_start_left(theirs, fitting, other, tmp_path):
    (saved := over_one_base(1, init_lora_weights=theirs)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"init_lora_weights={theirs!r}.* has {other!r}"):
        stoker.load_weights(over_one_base(2, init_lora_weights=other), tmp_path)
    stoker.load_weights(model := over_one_base(2, init_lora_weights=fitting), tmp_path)
    assert_identical(logits(model), logits(saved))


class Call:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("protocol", [2, 5])
def test_a_lightning_checkpoint_loads_into_its_module_or_a_model_within(protocol, tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, **options):
            super().__init__()
            self.save_hyperparameters(logger=False)
            self.net, self.loss = small_mlp(), nn.CrossEntropyLoss(torch.rand(5))
            self.student, self.teacher = nn.Linear(2, 2), nn.Linear(2, 2)

        def training_step(self, batch):
            return self.loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.net.parameters())
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])]

        def on_save_checkpoint(self, checkpoint):
            checkpoint["mine"] = Call(str(tmp_path / "made"))

    odd = {"path": Path("a"), "flags": argparse.Namespace(a={1}), "act": nn.GELU(), "seed": 2**80}
    saved = Task(**odd, mean=np.ones(3), raw=b"\xff", kinds=frozenset([int]))
    lightning.Trainer(
        max_epochs=1,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "last")],
    ).fit(saved, torch.utils.data.DataLoader(labelled(2), None))
    file = tmp_path / "last.ckpt"
    if protocol != 2:
        contents = torch.load(file, weights_only=False)
        (tmp_path / "made").rmdir()
        torch.save(contents, file, pickle_protocol=protocol)

    for model, expected, prefix in [
        (Task(), saved, ""),
        (small_mlp(), saved.net, ""),
        (nn.Linear(2, 2), saved.teacher, "teacher"),
    ]:
        assert stoker.load_weights(model, file, prefix=prefix) == ([], [])
        assert_identical(model.state_dict(), expected.state_dict())
    with pytest.raises(ValueError, match=r"each of 'student\.', 'teacher\.'; choose"):
        stoker.load_weights(nn.Linear(2, 2), file)
    with pytest.raises(ValueError, match=r"no key that begins with 'pupil\.'"):
        stoker.load_weights(nn.Linear(2, 2), file, prefix="pupil")
    assert not (tmp_path / "made").exists()
