"""Models whose frozen layers are quantised."""

import copy
import io
import pickle

import pytest
import torch
from offline import import_offline
from safetensors.torch import load_file
from support import ROOT, accelerate, assert_identical, assert_near, classify, labelled, small_mlp
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import stoker
from stoker.quant import dequantize_frozen, quantize_frozen, straight_through

peft = import_offline("peft")

each_format = pytest.mark.parametrize("format", ["q8_0", "nf4"])


def gpt2():
    sizes = {"n_embd": 48, "n_head": 2, "n_layer": 2, "vocab_size": 50, "n_positions": 16}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()


def llama():
    sizes = {"hidden_size": 40, "intermediate_size": 75, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=50)).eval()


def with_adapters(model, **options):
    is_gpt2 = isinstance(model, GPT2LMHeadModel)
    options = {"init_lora_weights": False, "fan_in_fan_out": is_gpt2} | options
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **options))


def converted(model):
    return [key.rpartition(".")[0] for key in model.state_dict() if key.endswith("_codes")]


def rounded_like(model, plain, format):
    """`plain`, with the values that `model` computes with in ordinary weights."""
    for name in converted(model):
        weight = plain.get_submodule(name).weight
        weight.data = straight_through(weight.data, format)
    return plain


def language_loss(model, ids):
    return model(input_ids=ids, labels=ids).loss


def frozen_mlp(format="nf4"):
    model = small_mlp()
    model[0].requires_grad_(False)
    return quantize_frozen(model, format)


@each_format
@pytest.mark.parametrize("make", [gpt2, llama])
@pytest.mark.parametrize("adapters_first", [False, True])
def test_adapters_train_as_over_the_same_values_in_plain_pytorch(format, make, adapters_first):
    base = make().requires_grad_(False)
    if adapters_first:
        plain = with_adapters(base)
        model = quantize_frozen(copy.deepcopy(plain), format)
        plain = rounded_like(model, plain, format)
    else:
        model = quantize_frozen(copy.deepcopy(base), format)
        plain, model = with_adapters(rounded_like(model, base, format)), with_adapters(model)
    assert len(converted(model)) == (8 if make is gpt2 else 15)
    accelerator = accelerate(model, torch.optim.SGD(model.parameters(), 0.1))
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for ids in torch.randint(50, (3, 2, 11)):
        loss = language_loss(plain, ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert_near(accelerator.step(ids, language_loss), loss.detach(), 1e-6)
    torch.testing.assert_close(*map(peft.get_peft_model_state_dict, (model, plain)))


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"init_lora_weights": "gaussian", "use_rslora": True}]
)
def test_other_adapters_and_checkpointed_blocks(options):
    base = llama().requires_grad_(False)
    model = quantize_frozen(copy.deepcopy(base), "nf4")
    ids, gradients = torch.randint(50, (2, 11)), []
    for each in (model, rounded_like(model, base, "nf4")):
        adapted = with_adapters(each, **options)
        checkpoint(language_loss, adapted, ids, use_reentrant=False).backward()
        gradients.append([p.grad for p in each.parameters() if p.requires_grad])
    torch.testing.assert_close(*gradients)


def test_adapters_are_saved_unloaded_and_merged(tmp_path):
    base, ids = quantize_frozen(gpt2().requires_grad_(False), "nf4"), torch.randint(50, (2, 11))
    model = with_adapters(copy.deepcopy(base))
    loss = language_loss(model, ids)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
    assert_identical(language_loss(loaded, ids), loss)
    assert_identical(language_loss(loaded.unload(), ids), language_loss(base, ids))
    for safe_merge in (False, True):
        with pytest.raises(RuntimeError, match="dequantize_frozen"):
            model.merge_and_unload(safe_merge=safe_merge)
    merged = dequantize_frozen(model).merge_and_unload()
    assert list(merged.state_dict()) == list(gpt2().state_dict())
    assert_near(language_loss(merged, ids), loss.detach(), 1e-6)


def test_frozen_adapters_are_left_alone():
    model = quantize_frozen(with_adapters(gpt2()).requires_grad_(False))
    assert all(name.endswith("base_layer") for name in converted(model))


@pytest.mark.parametrize(("format", "share"), [("q8_0", 0.27), ("nf4", 0.15)])
def test_only_codes_and_scales_are_kept(format, share):
    layer = quantize_frozen(nn.Linear(301, 77, bias=False).requires_grad_(False), format)
    assert not list(layer.parameters())
    assert sum(each.untyped_storage().nbytes() for each in layer.buffers()) < share * 301 * 77 * 4
    assert isinstance(layer, nn.Linear)
    assert (layer.weight.shape, layer.weight.dtype) == ((77, 301), torch.float32)
    assert repr(layer).startswith(f"Linear[{format}](in_features=301")


def test_what_is_converted():
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in "abcdef"})
    model.update({"again": model.a, "embedding": nn.Embedding(8, 8)})
    model["encoder"] = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model.b.weight, model.c.weight = model.embedding.weight, model.d.weight
    model.requires_grad_(False).e.requires_grad_(True)
    model.a.bias.requires_grad_(True)
    quantize_frozen(model, "Q8_0", skip=["f", "encoder.linear2"])
    assert converted(model) == ["a", "c", "d", "again", "encoder.linear1"]
    assert model.c.q8_0_codes is model.d.q8_0_codes
    model.a(torch.ones(3, 8)).sum().backward()
    assert_identical(model.a.bias.grad, torch.full((8,), 3.0))
    x = torch.randn(2, 5, 8)
    with torch.no_grad():  # Where the encoder would hand its weights to a fused op.
        ours = model.eval().encoder(x)
        assert_near(ours, dequantize_frozen(model).encoder(x), 2e-6)


def test_a_subclass_keeps_its_forward_and_hooks():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * (x @ self.weight.T) + self.weight[:, 0]

    plain, x = Doubled(9, 5).requires_grad_(False), torch.randn(3, 9)
    plain.register_forward_hook(lambda module, inputs, output: output + 1)
    layer = quantize_frozen(copy.deepcopy(plain))
    assert_near(layer(x), rounded_like(layer, plain, "nf4")(x), 2e-6)


@each_format
def test_casts_keep_the_codes_and_scales(format):
    model = frozen_mlp(format)
    weight = model[0].weight + 0
    assert model.bfloat16()(torch.ones(2, 12, dtype=torch.bfloat16)).dtype == torch.bfloat16
    assert model[0].weight.dtype == torch.bfloat16
    assert_identical(model.float()[0].weight + 0, weight)
    assert model.to("meta")(torch.ones(2, 12, device="meta")).shape == (2, 5)


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "p=bf16", "p=f32,c=f8_e4m3", "p=f64"])
def test_each_precision_trains_beside_an_ema(dtype):
    model, (batch,) = frozen_mlp(), labelled(1)
    weight, ema = model[0].weight + 0, stoker.EMA(model, 0.5, warmup=False)
    accelerator = accelerate(model, torch.optim.SGD(model.parameters(), 0.3), dtype=dtype, ema=ema)
    losses = [accelerator.step(batch, classify) for _ in range(20)]
    assert losses[-1] < 0.7 * losses[0]
    with ema.average_parameters():
        assert_identical((model[0].weight + 0).float(), weight)


@pytest.mark.parametrize(("make", "is_told"), [(small_mlp, False), (frozen_mlp, True)])
def test_the_report_says_that_fp8_leaves_quantised_layers_out(make, is_told):
    model = make()
    accelerator = accelerate(model, torch.optim.SGD(model.parameters()), dtype="f8_e4m3")
    assert ("quantised layers do not use FP8" in str(accelerator.report())) == is_told


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    other = frozen_mlp()
    other.load_state_dict(torch.load(file, weights_only=True))
    return other


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_torch_save],
)
def test_a_copy_computes_the_same(duplicate):
    model, x = frozen_mlp(), torch.randn(3, 12)
    assert_identical(duplicate(model)(x), model(x))


@each_format
def test_a_run_resumes_from_a_checkpoint_bit_for_bit(format, tmp_path):
    def start(seed):
        torch.manual_seed(seed)
        model = with_adapters(quantize_frozen(gpt2().requires_grad_(False), format)).train()
        trained = [each for each in model.parameters() if each.requires_grad]
        return accelerate(model, stoker.FusedAdamW(trained), ema=stoker.EMA(model))

    first, ids = start(0), torch.randint(50, (2, 11))
    second = start(2)
    first.step(ids, language_loss)
    first.save(tmp_path / "checkpoint")
    losses = [first.step(ids, language_loss) for _ in range(2)]
    second.load(tmp_path / "checkpoint")
    assert_identical([second.step(ids, language_loss) for _ in range(2)], losses)
    assert_identical(second.model.state_dict(), first.model.state_dict())


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.pt"])
def test_weights_are_saved_packed_and_load_only_into_their_format(name, tmp_path):
    model, other, x = frozen_mlp(), frozen_mlp(), torch.randn(3, 12)
    stoker.save_weights(model, tmp_path / name)
    stoker.load_weights(other, tmp_path / name)
    assert_identical(other(x), model(x))
    for unfit in (frozen_mlp("q8_0"), small_mlp()):
        with pytest.raises(ValueError, match="nf4_codes"):
            stoker.load_weights(unfit, tmp_path / name)


def test_the_stored_format():
    model = nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 3)).requires_grad_(False)
    for layer, format in zip(model, ["q8_0", "nf4"], strict=True):
        quantize_frozen(layer, format)
    model.load_state_dict(load_file(ROOT / "tests/fixtures/quantized_v1.safetensors"))
    for layer, format in zip(model, ["q8_0", "nf4"], strict=True):
        saved = torch.linspace(-1, 1, layer.weight.numel()).view(layer.weight.shape)
        assert_identical(layer.weight + 0, straight_through(saved, format))


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.reset_parameters(),
        lambda layer: layer.weight.data.zero_(),
        lambda layer: setattr(layer.weight, "data", torch.ones(33, 12)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(33, 12))),
        lambda layer: layer.weight.requires_grad_(),
    ],
)
def test_a_write_to_the_weight_is_refused(write):
    with pytest.raises(RuntimeError, match="dequantize_frozen"):
        write(frozen_mlp()[0])


def test_wrong_input_changes_nothing():
    model = small_mlp()
    with pytest.raises(ValueError, match=r"no frozen linear layer.*requires_grad_\(False\)"):
        quantize_frozen(model)
    model.requires_grad_(False)
    with pytest.raises(ValueError, match="'fp4'; did you mean 'nf4'"):
        quantize_frozen(model, "fp4")
    with pytest.raises(ValueError, match="'lm-head'.*did you mean 'lm_head'"):  # noqa: RUF043
        quantize_frozen(gpt2(), skip="lm-head")
    model[3].weight[1, 1] = 1e7
    with pytest.raises(ValueError, match=r"layer '3' holds 1e\+07, which q8_0 cannot"):
        quantize_frozen(model, "q8_0")
    assert not converted(model)
    with pytest.raises(ValueError, match=r"last size is 12, but got shape \[2, 13\]"):
        frozen_mlp()(torch.ones(2, 13))
