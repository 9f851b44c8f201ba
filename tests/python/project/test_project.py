"""The demo, the docs' tables, the benchmarks and the project's own tools."""

import ast
import importlib.util
import inspect
import re
import signal
import subprocess
import sys

import pytest
from support import ROOT

import stoker


def run_script(path, *arguments):
    command = [sys.executable, ROOT / path, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def load(path):
    spec = importlib.util.spec_from_file_location(path, ROOT / path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.slow
def test_the_demo_goes_on_after_ctrl_c_learns_and_agrees_with_plain_pytorch(tmp_path):
    arguments = ["--updates", "100", "--run-dir", tmp_path]
    command = [sys.executable, ROOT / "examples/python/gpt.py", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        first = next(line for line in process.stdout if "val_loss" in line)
        process.send_signal(signal.SIGINT)
        stopped_at = re.search(r"Saved at .*update (\d+)", process.stdout.read())[1]
    assert process.returncode == 130

    result = run_script("examples/python/gpt.py", *arguments)
    assert result.returncode == 0, result.stderr
    assert f"update-{stopped_at:0>8}" in result.stdout
    losses = [float(loss) for loss in re.findall(r"val_loss (\S+)", first + result.stdout)]
    assert losses[-1] < 0.9 * losses[0]
    assert "agrees with plain PyTorch" in result.stdout
    assert re.search(r"tuned PyTorch loop.*: \d+\.\d\d times as fast.\n$", result.stdout)


@pytest.mark.slow
def test_a_run_that_is_really_killed_ends_as_the_unbroken_one():
    result = run_script("tools/kill_test.py", "--kills", "10")
    assert result.returncode == 0, result.stderr
    assert "bit for bit" in result.stdout


def test_the_proof_on_a_gpu_goes_on_past_a_failure_and_ends_with_a_table(tmp_path, capsys):
    parts = {"first": "echo a fault; false", "second": "sleep 60", "third": "echo '3 passed'"}
    with pytest.raises(SystemExit) as ending:
        load("tools/prove_gpu.py").main(["--limit", "2", "--logs", str(tmp_path)], parts)
    rows = [re.split(" {2,}", line) for line in capsys.readouterr().out.splitlines()[-3:]]
    assert [row[:2] + row[3:] for row in rows] == [
        ["first", "FAILED", "a fault"],
        ["second", "TOO SLOW", ""],
        ["third", "passed", "3 passed"],
    ]
    assert ending.value.code


def test_the_proof_on_a_gpu_has_every_test_of_the_device():
    commands = " ".join(load("tools/prove_gpu.py").PARTS.values())
    named = set(re.findall(r"tests/device/\w+\.py", commands))
    assert named == {str(path.relative_to(ROOT)) for path in ROOT.glob("tests/device/test_*.py")}


@pytest.mark.slow
def test_random_jobs_agree_with_a_plain_loop_with_and_without_a_kill():
    result = run_script("tools/differential/compare.py", "--jobs", "24")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "24 of 24 jobs agree" in result.stdout


@pytest.mark.slow
def test_the_readers_survive_a_short_fuzzing():
    result = run_script("tools/fuzz.py", "--cases", "150")
    assert result.returncode == 0, result.stderr
    for target in ["manifest_values", "shards_of_ranks"]:
        assert re.search(rf"{target} +[1-9]\d* read", result.stdout), "no checksum was mended"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_demo_reads_text_as_people_save_it(encoding, tmp_path):
    text = "Café au lait.\n" * 100
    (tmp_path / "text").write_text(text, encoding=encoding, newline="\r\n")
    assert load("examples/python/gpt.py").read_text(tmp_path / "text") == text


@pytest.mark.parametrize(
    ("version", "pin"),
    [("2.14.1", "2.14.*"), ("2.17.0.dev20261201", "2.17.0.dev20261201"), ("2.17.0a0", "2.17.0a0")],
)
def test_a_wheel_takes_any_patch_release_of_its_torch_but_no_other_nightly(version, pin):
    assert load("tools/torch_pin.py").requirement(version) == f"torch=={pin}"


def test_the_readmes_chart_shows_the_present_figures():
    result = run_script("tools/speed_chart.py")
    assert result.returncode == 0, result.stderr
    assert result.stdout == (ROOT / "docs/speed.svg").read_text()


@pytest.mark.parametrize(
    "module", ["", "distributed", "tree", "quant", "implicit", "aparser", "profiler"]
)
def test_every_public_name_is_documented(module):
    """It heads a span of code, or a sample uses it. A word of prose, or of C++, does not count."""
    documented = set()
    for page in set(ROOT.glob("docs/*.md")) - {ROOT / "docs/architecture.md"}:
        parts = page.read_text().split("```")
        for span in re.findall(r"`([^`]+)`", " ".join(parts[::2])):
            documented.update(re.match(r"(?:@|with )?([\w.]*)", span)[1].split("."))
        for sample in parts[1::2]:
            language, _, source = sample.partition("\n")
            if language in ("python", "py"):
                documented.update(names_used_by(source))
            elif language == "sh":
                documented.update(re.findall(r"\bstoker\.(\w+)", source))
    names = (getattr(stoker, module) if module else stoker).__all__
    assert [name for name in names if name not in documented] == []


def names_used_by(source):
    """Its attributes and its imports from Stoker, but not its variables, strings or comments."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("stoker"):
            yield from [*node.module.split("."), *(alias.name for alias in node.names)]


def table_rows(page, heading):
    """For each row of the table under `heading`, the code in its first cell and in its second."""
    section = (ROOT / page).read_text().split(f"\n{heading}\n")[1].split("\n#")[0]
    rows = [line.split("|")[1:3] for line in section.splitlines() if line.startswith("|")]
    return [[re.findall(r"`([^`]+)`", cell) for cell in row] for row in rows]


def test_every_option_is_documented_and_typed():
    options, stub = (
        stoker.AcceleratorConfig().to_dict(),
        (ROOT / "python/stoker/_C.pyi").read_text(),
    )
    assert options == {
        name: ast.literal_eval(default)
        for row in table_rows("docs/accelerator.md", "## Options")
        for name, default in zip(*row, strict=True)
    }
    for name in options:
        assert f"    {name}: " in stub
    arguments = [name for row in table_rows("docs/trainer.md", "## Arguments") for name in row[0]]
    assert sorted(arguments) == sorted(inspect.signature(stoker.Trainer).parameters)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "arguments", "row"),
    [
        (
            "steps.py",
            ["--groups", "models", "--jobs", "perceptron", "--peers", "tuned", "--rounds", "1"],
            "geometric mean # #",
        ),
        (
            "cores.py",
            ["--groups", "models", "--jobs", "perceptron", "--threads", "64"],
            "64 # #x .*Gemm",
        ),
        ("ops.py", ["--groups", "elementwise", "--seconds", "0"], "group norm.* # # #x"),
        ("tiles.py", ["--dtypes", "fp32", "--seconds", "0"], "524 x 8 to 2560 # #"),
        ("optimizers.py", ["--cases", "lion", "--seconds", "0"], "lion # # #x"),
        ("precision.py", ["--jobs", "perceptron", "--seconds", "0"], "perceptron # #"),
        ("convergence.py", ["--cases", "8-bit-state", "--updates", "2"], "8-bit-state # #% #%"),
        ("quantized.py", ["--jobs", "narrow-512", "--seconds", "0"], r"narrow-512 .* 0\.266"),
        ("scale.py", ["--shrink", "100"], "checkpoint bytes #"),
        ("gpu.py", ["--jobs", "small", "--seconds", "0", "--mode", "none"], "small #x in #% of"),
        (
            "hosts.py",
            ["--runs", "transformers:bert", "lightning:mobilenet", "--steps", "1", "--rounds", "1"],
            "bert # # #\nlightning +mobilenet # # #",
        ),
        ("distributed.py", ["--job", "perceptron", "--seconds", "1"], "the fullest holds 25"),
        (
            "memory.py",
            ["--small", "--jobs", "perceptron", "--seconds", "0"],
            "words: # MiB beyond the head's gradient",
        ),
        (
            "trainer.py",
            ["--seconds", "0", "--megabytes", "1", "--steps", "50", "--steps-after-save", "1"],
            "async_save # ms",
        ),
    ],
)
def test_a_benchmark_runs(script, arguments, row, tmp_path):
    """`row` is a pattern in which # stands for a number."""
    limits = tmp_path / "limits"
    limits.write_text("#!/bin/sh\necho 100 10\n")
    limits.chmod(0o755)
    has_limits = script == "ops.py"
    result = run_script(f"benchmarks/{script}", *arguments, *["--limits", limits] * has_limits)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr, result.stderr  # Of a process that it started.
    assert not re.search(r"\b(nanx?|infx?|DIFFERENT)\b", result.stdout), result.stdout
    assert re.search(row.replace("#", r" *[-+]?\d[\d.]*"), result.stdout), result.stdout


@pytest.mark.parametrize(
    ("file", "header", "allowed"),
    [
        ("ops/a.cpp", "stoker/runtime/b.h", True),
        ("ops/a.cpp", "stoker/ops/b.h", True),
        ("ops/a.cpp", "stoker/optim/b.h", False),
        ("core/a.h", "stoker/engine/b.h", False),
        ("core/a.h", "../engine/b.h", False),
        ("ops/a.cpp", "stoker/kernels/cpu/simd.h", False),
        ("engine/a.cpp", "pybind11/pybind11.h", False),
        ("novel/a.cpp", "vector", False),
    ],
)
def test_the_layer_check(file, header, allowed, tmp_path):
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text(f'#include "{header}"\n')
    assert len(list(load("tools/check_layers.py").faults(tmp_path))) == (not allowed)


@pytest.mark.parametrize(
    ("line", "is_hook"),
    [
        ("#include <torch/library.h>", True),
        ("#include <torch/csrc/autograd/engine.h>", True),
        ("#include <c10/core/impl/COW.h>", True),
        ("TORCH_LIBRARY_IMPL(aten, CPU, library) {}", True),
        ("at::addThreadLocalCallback(callback);", True),
        ("class Mine final : public c10::TensorImpl {};", True),
        ("c10::SetCPUAllocator(&pool);", True),
        ("at::globalContext().setBenchmarkCuDNN(true);", True),
        ("#include <torch/csrc/autograd/custom_function.h>", False),
        ("c10::impl::VirtualGuardImpl backend(type);", False),
        ("// Unlike torch::Library, this registers nothing.", False),
    ],
)
@pytest.mark.parametrize("folder", ["dispatch", "ops"])
def test_only_dispatch_may_hook_into_torch(folder, line, is_hook, tmp_path):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "a.cpp").write_text(f"{line}\n")
    faults = list(load("tools/check_layers.py").faults(tmp_path))
    assert len(faults) == (is_hook and folder != "dispatch")
