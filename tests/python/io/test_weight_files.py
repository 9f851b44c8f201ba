"""Weights to and from safetensors, torch.save and Hugging Face, against those packages."""

import functools
import gc
import json
import os
import runpy
import struct
import subprocess
import zipfile

import pytest
import torch
from runs import PEER, PeerModel, flip_byte
from safetensors.torch import load_file, save_file
from support import ROOT, accelerate, assert_identical, run_python, small_mlp, snapshot
from torch import nn

import stoker

TYPES = [
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16,
    torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64,
    torch.float8_e4m3fn,
]  # fmt: skip


def holding(tensors):
    model = nn.Module()
    for name, tensor in tensors.items():
        model.register_buffer(name, tensor)
    return model


def every_kind():
    tensors = {f"t{i}": (5 * torch.rand(3, 5)).to(dtype) for i, dtype in enumerate(TYPES)}
    return tensors | {"scalar": torch.tensor(2.0), "empty": torch.ones(0, 4), "é": torch.ones(7)}


def as_bytes(tensors):
    return {
        name: (t.dtype, t.shape, t.flatten().view(torch.uint8).tolist())
        for name, t in tensors.items()
    }


@pytest.mark.parametrize("name", ["w.safetensors", "w.bin", "w.pt", "W.CKPT"])
def test_files_go_both_ways(name, tmp_path):
    is_torchs = name[-3:] in (".pt", "KPT")
    tensors = every_kind()
    stoker.save_weights(holding(tensors | {"turned": tensors["t9"].T}), tmp_path / "new" / name)
    read = (
        torch.load(tmp_path / "new" / name, weights_only=True)
        if is_torchs
        else load_file(tmp_path / "new" / name)
    )
    assert_identical(read.pop("turned"), tensors["t9"].T)
    assert as_bytes(read) == as_bytes(tensors)

    (torch.save if is_torchs else save_file)(tensors, tmp_path / name)
    model = holding({key: torch.zeros_like(tensor) for key, tensor in tensors.items()})
    assert stoker.load_weights(model, tmp_path / name) == ([], [])
    assert as_bytes(model.state_dict()) == as_bytes(tensors)


@pytest.mark.parametrize("protocol", [2, 4])
def test_views_and_parameters_from_torch_save(protocol, tmp_path):
    base = torch.randn(300, 6)
    tensors = {"a": nn.Parameter(base), "b": base[2:, 1::2].T, "c": base[0].expand(4, 6)}
    torch.save(
        holding(tensors).state_dict(keep_vars=True), tmp_path / "w", pickle_protocol=protocol
    )
    stoker.load_weights(
        model := holding({k: torch.zeros(v.shape) for k, v in tensors.items()}), tmp_path / "w"
    )
    assert_identical(dict(model.state_dict()), tensors)


@pytest.mark.parametrize(("name", "read"), [("w.safetensors", load_file), ("w.pt", torch.load)])
def test_tensors_larger_than_any_buffer_go_through_whole(name, read, tmp_path):
    tensors = {"a": torch.rand(5_000_003), "b": torch.rand(1001, 3001).T, "c": torch.rand(3).half()}
    model = holding(tensors)
    stoker.save_weights(model, tmp_path / name)
    assert_identical(read(tmp_path / name), tensors)

    model.weight = nn.Parameter(torch.ones(1))
    stoker.Accelerator(model, torch.optim.SGD(model.parameters())).save(tmp_path / "saved")
    stoker.export_weights(tmp_path / "saved", tmp_path / name)
    assert_identical(read(tmp_path / name), dict(model.state_dict()))


def test_a_model_is_loaded_with_the_same_hooks_and_keys_as_by_torch(tmp_path):
    def hooked(calls):
        model = nn.Sequential(
            *(nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1)) for _ in range(12))
        )
        model.add_module("absent", None)

        def before(_, state, prefix, metadata, *rest):
            calls.append((prefix, [*state], metadata))
            if prefix == "1.":
                state["1.0.bias"] = state.pop("1.1.weight")

        for module in model.modules():
            module.register_load_state_dict_pre_hook(before)
            module.register_load_state_dict_post_hook(lambda _, keys: calls.append(repr(keys)))
        return model

    source, ours, torchs = hooked([]), hooked(our_calls := []), hooked(torchs_calls := [])
    stoker.save_weights(source, tmp_path / "w.safetensors")
    stoker.load_weights(ours, tmp_path / "w.safetensors")
    torchs.load_state_dict(source.state_dict(), strict=False)
    assert our_calls == torchs_calls
    assert_identical(ours.state_dict(), torchs.state_dict())


@pytest.mark.parametrize("place", ["the instance", "its class", "nn.Module"])
def test_a_replaced_load_state_dict_is_called(place, tmp_path, monkeypatch):
    model, torchs = nn.Linear(1, 1), nn.Module.load_state_dict

    @functools.wraps(torchs)
    def negating(module, state, **options):
        return torchs(module, {name: -tensor for name, tensor in state.items()}, **options)

    owner = {"the instance": model, "its class": nn.Linear, "nn.Module": nn.Module}[place]
    method = functools.partial(negating, model) if owner is model else negating
    monkeypatch.setattr(owner, "load_state_dict", method)
    stoker.save_weights(source := nn.Linear(1, 1), tmp_path / "w.pt")
    stoker.load_weights(model, tmp_path / "w.pt")
    assert torch.equal(model.weight, -source.weight)


@pytest.mark.parametrize("is_collecting", [True, False])
def test_the_collector_is_left_as_it_was_even_by_a_load_that_fails(is_collecting, tmp_path):
    stoker.save_weights(holding({"a": torch.ones(2)}), tmp_path / "w.pt")
    gc.enable() if is_collecting else gc.disable()
    try:
        with pytest.raises(ValueError, match="size mismatch for a"):
            stoker.load_weights(holding({"a": torch.ones(3)}), tmp_path / "w.pt")
        assert gc.isenabled() == is_collecting
    finally:
        gc.enable()


def test_ties_are_kept_in_a_pt_file(tmp_path):
    weight = torch.randn(100)
    stoker.save_weights(holding({"a": weight, "b": weight}), tmp_path / "w.pt")
    read = torch.load(tmp_path / "w.pt", weights_only=True)
    assert read["a"].data_ptr() == read["b"].data_ptr()


@pytest.mark.parametrize("shard_size", ["20KB", "1GB"])
def test_a_hugging_face_folder(shard_size, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=90,
        n_positions=16,
        n_embd=32,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    (saved := GPT2LMHeadModel(config)).save_pretrained(tmp_path, max_shard_size=shard_size)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard_size == "20KB")
    loaded = GPT2LMHeadModel(config)
    assert stoker.load_weights(loaded, tmp_path) == ([], [])
    assert_identical(loaded.state_dict(), saved.state_dict())


def test_missing_and_unexpected_keys_are_told(tmp_path):
    save_file({"0.bias": torch.ones(33), "extra": torch.ones(1)}, tmp_path / "w")
    before = snapshot(model := small_mlp())
    with pytest.raises(
        ValueError, match=r"missing keys: '0\.weight', '3.*unexpected keys: 'extra'"
    ):
        stoker.load_weights(model, tmp_path / "w")
    assert_identical(snapshot(model), before)
    keys = stoker.load_weights(model, tmp_path / "w", strict=False)
    assert keys == (["0.weight", "3.weight", "3.bias"], ["extra"])
    assert_identical(model[0].bias, torch.ones(33))


def test_a_buffer_of_another_shape_changes_nothing(tmp_path):
    save_file({"a": torch.ones(2), "b": torch.ones(3)}, tmp_path / "w")
    with pytest.raises(ValueError, match="size mismatch for b"):
        stoker.load_weights(
            model := holding({"a": torch.zeros(2), "b": torch.zeros(2)}), tmp_path / "w"
        )
    assert not model.a.any()


@pytest.mark.parametrize("form", ["safetensors", "pt", "shards"])
def test_cpp_loads_them_into_a_module(form, tmp_path):
    weights = PeerModel().state_dict()
    weights["head.bias"] = weights.pop("second.bias")
    path = tmp_path / "weights"
    if form == "shards":
        path.mkdir()
        places = {name: f"{name[0]}.safetensors" for name in weights}
        for file in set(places.values()):
            save_file({name: weights[name] for name in places if places[name] == file}, path / file)
        (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    else:
        (torch.save if form == "pt" else save_file)(weights, path)
    result = subprocess.run(
        [PEER, "load", path, tmp_path / "out.pt"], capture_output=True, text=True, check=True
    )
    assert result.stdout == "missing keys: 'second.bias'; unexpected keys: 'head.bias'\n"
    written = torch.load(tmp_path / "out.pt", weights_only=True)
    del written["second.bias"], weights["head.bias"]
    assert_identical(written, dict(weights))


def safetensors(header, data=b"\0" * 8):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(shape=(2,), offsets=(0, 8), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


BROKEN = {
    "has 0 bytes": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "limit is 100000000": struct.pack("<Q", 2**63) + b"{}",
    "cut short or damaged": struct.pack("<Q", 100) + b"{}",
    "need 8 bytes, but it has 4": safetensors({"a": entry()}, b"1234"),
    "need 8 bytes, but it has 9": safetensors({"a": entry()}, b"123456789"),
    "'b' begins at 0": safetensors({"a": entry(), "b": entry()}),
    "needs 12 bytes": safetensors({"a": entry(shape=[3])}),
    "too large": safetensors({"a": entry(shape=[2**62, 4, 0], offsets=[0, 0])}),
    "'shape' has -1": safetensors({"a": entry(shape=[-1, -2])}),
    "over 64 dimensions": safetensors({"a": entry(shape=[1] * 64 + [2])}),
    "'F4' is not supported": safetensors({"a": entry(dtype="F4")}),
    "given twice": safetensors(b'{"a": 1, "a": 1}'),
    "nested more than 64": safetensors(b'{"a":' + b"[" * 10**6),
    "not UTF-8": safetensors(b'{"\xff": 1}'),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_safetensors_file_is_refused_by_name(message, tmp_path):
    (tmp_path / "broken").write_bytes(BROKEN[message])
    with pytest.raises(ValueError, match=f"broken.*{message}"):
        stoker.load_weights(small_mlp(), tmp_path / "broken")


def test_a_shard_outside_the_folder_is_refused(tmp_path):
    (tmp_path / "index.json").write_text('{"weight_map": {"a": "../a.safetensors"}}')
    with pytest.raises(ValueError, match="not in the index's own folder"):
        stoker.load_weights(small_mlp(), tmp_path / "index.json")


def test_a_pickle_runs_no_code(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"a": Call()}, tmp_path / "w.pt")
    with pytest.raises(ValueError, match=r"holds a posix\.mkdir"):
        stoker.load_weights(small_mlp(), tmp_path / "w.pt")
    assert not (tmp_path / "made").exists()


def test_other_torch_files_are_refused_with_a_remedy(tmp_path):
    path, model = tmp_path / "w.pt", small_mlp()

    def refused(message):
        with pytest.raises(ValueError, match=rf"w\.pt.*{message}"):
            stoker.load_weights(model, path)

    torch.save(model, path)
    refused(r"Sequential.*state_dict\(\)")
    torch.save(model.state_dict(), path, _use_new_zipfile_serialization=False)
    refused("before torch 1.6")
    torch.save(torch.ones(2), path)
    refused("not a state dict")
    doubled = [0]
    for _ in range(40):
        doubled = [doubled, doubled]
    torch.save({"a": doubled}, path)
    refused("values take over")
    torch.save(model.state_dict(), path)
    with zipfile.ZipFile(path) as archive:
        flip_byte(path, path.read_bytes().index(archive.read("w/data/0")))
    refused("does not match its checksum")
    path.write_bytes(path.read_bytes()[:-100])
    refused("cut short")


def test_files_that_would_fill_the_memory_are_refused_by_name(tmp_path):
    wide = b'{"a":[' + b"0," * 20_000_000 + b"0]}"
    (tmp_path / "wide.safetensors").write_bytes(struct.pack("<Q", len(wide)) + wide)
    (tmp_path / "wide.index.json").write_bytes(wide)
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/manifest.json").write_bytes(wide[:-1] + b',"crc32c":"0"}')
    for name, opcode in {"marks.pt": b"(", "memo.pt": b"\x94"}.items():
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("archive/data.pkl", b"N" + opcode * 90_000_000 + b".")
    source = """
        import os, resource, torch, stoker
        model = torch.nn.Linear(1, 1)
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**30,) * 2)
        for name in sorted(os.listdir()):
            try:
                stoker.load_weights(model, name)
            except ValueError as error:
                print(name in str(error), "more than" in str(error))
    """
    result = run_python(source, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split("\n") == [
        *["True True"] * 2,
        "True False",
        *["True True"] * 2,
        "",
    ], result.stderr


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.complex128])
def test_each_name_of_a_tied_weight_gets_its_average(dtype, tmp_path):
    model = nn.Module()
    model.a = model.b = nn.Parameter(torch.ones(3, dtype=dtype))
    accelerator = accelerate(model, ema=(ema := stoker.EMA(model, decay=0.9)))
    for _ in range(3):
        accelerator.step(torch.ones(1), lambda model, _: model.a.real.sum())
    accelerator.save(tmp_path / "saved")
    stoker.export_weights(tmp_path / "saved", tmp_path / "ema.pt", ema=True)
    with ema.average_parameters():
        expected = {"a": model.a.detach().clone(), "b": model.a.detach().clone()}
    assert not expected["a"].equal(model.a)
    assert_identical(dict(torch.load(tmp_path / "ema.pt", weights_only=True)), expected)


@pytest.mark.parametrize("state", [0.5, None, "text", [1]])
def test_a_checkpoint_whose_model_is_no_dict_is_refused(state, tmp_path):
    manifest = {"format": "stoker-checkpoint", "version": 1, "is_best": False}
    fuzz = runpy.run_path(ROOT / "tools/fuzz.py")
    fuzz["write_manifest"](tmp_path, manifest | {"parts": {"model": {"state": state}}})
    with pytest.raises(ValueError, match="in place of a dict of weights"):
        stoker.load_weights(small_mlp(), tmp_path)
