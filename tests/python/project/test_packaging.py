"""Stoker as a user installs it, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
import torch
from support import ROOT, run_python

pytestmark = pytest.mark.slow

CMAKE = Path(sys.executable).with_name("cmake")
SERIES = ".".join(torch.__version__.split(".")[:2])

TRAINS = """
    import stoker, torch
    model = torch.nn.Linear(4, 4)
    accelerator = stoker.Accelerator(model, torch.optim.AdamW(model.parameters()), device="cpu")
    accelerator.step(torch.ones(4, 4), lambda model, batch: model(batch).sum())
    print(stoker.cmake_prefix_path)
"""


def run(*command, **environment):
    """With no CUDA toolkit on the path."""
    path = [folder for folder in os.environ["PATH"].split(":") if not Path(folder, "nvcc").exists()]
    environment = os.environ | {"PATH": ":".join([*path, "/usr/bin"]), **environment}
    result = subprocess.run(
        command, env=environment, capture_output=True, errors="replace", check=False
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def new_environment(folder, without=()):
    """A virtual environment that has torch, by links, and no Stoker. Returns its Python."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for entry in Path(torch.__file__).parents[1].iterdir():
        name = entry.name.lower()
        if "stoker" not in name and not name.startswith(("pip", "scikit_build", *without)):
            (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


def pip(python, *arguments, **environment):
    environment |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(Path(sys.prefix, "wheels"))}
    return run(sys.executable, "-m", "pip", "--python", python, *arguments, **environment)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Builds a wheel from a git URL of the working tree, has it audited, and installs it."""
    folder = tmp_path_factory.mktemp("packaging")
    repository = folder / "repository"
    ignored = shutil.ignore_patterns(".*", "build*", "dist", "__pycache__")
    shutil.copytree(ROOT, repository, ignore=ignored)
    git = "git", "-C", repository, "-c", "user.name=Test", "-c", "user.email=test@localhost"
    for command in (["init"], ["add", "."], ["commit", "--message=Test"]):
        run(*git, *command)

    python = new_environment(folder / "environment")
    # With the development build's folder and flags, ccache has nearly every file already.
    alike = ["-Cbuild-dir=build", "-Ccmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=ON"]
    pip(python, "wheel", "--no-deps", *alike, "--wheel-dir", folder, f"git+{repository.as_uri()}")
    places = f"VENV={sys.prefix}", f"PLAIN_WHEEL={folder}", f"DIST={folder / 'dist'}"
    run("make", "-C", repository, "wheel", "--assume-old=plain-wheel", *places)
    (wheel,) = folder.glob("dist/*")
    pip(python, "install", wheel, PATH=str(python.parent))  # No compiler is there.
    shutil.rmtree(repository)
    result = run_python(TRAINS, python=python, cwd=folder)
    assert result.returncode == 0, result.stderr
    assert "AdamW, fused" in result.stdout
    return python, wheel, Path(result.stdout.splitlines()[-1])


def test_the_wheel_is_pinned_to_its_torch_and_stands_alone(installed):
    python, wheel, prefix = installed
    assert prefix.is_relative_to(python.parents[1])
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        assert f"Requires-Dist: torch=={SERIES}.*\n" in archive.read(name).decode()
        assert re.findall(r"Requires-Dist: (\w+)>", archive.read(name).decode()) == [
            "optree",
            "PyYAML",
        ]
        assert "stoker/py.typed" in archive.namelist()
        assert {name for name in archive.namelist() if name.endswith(".h")} == {
            f"stoker/{header.relative_to(ROOT)}" for header in (ROOT / "include").rglob("*.h")
        }
        assert b".nv_fatbin" not in archive.read("stoker/lib/libstoker.so")


def test_the_wheel_is_manylinux_and_holds_no_library_but_its_own(installed):
    wheel = installed[1]
    assert "-manylinux_" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        libraries = {name.split(".")[0] for name in archive.namelist() if ".so" in name}
    assert libraries == {"stoker/_C", "stoker/lib/libstoker"}


def test_only_trees_and_yaml_need_more_than_torch(installed, tmp_path):
    python = new_environment(tmp_path / "bare", without=("optree", "yaml", "_yaml", "pyyaml"))
    (packages,) = tmp_path.glob("bare/lib/python*/site-packages")
    (packages / "stoker").symlink_to(installed[2])
    others = """
    from stoker import aparser, implicit, quant
    quant.quantize_frozen(model.requires_grad_(False))(torch.ones(4))
    aparser.DataClassArgumentParser(stoker.AcceleratorConfig).parse_args_into_dataclasses([])
    print("all but trees")
    import stoker.tree
    """
    result = run_python(TRAINS + others, python=python, cwd=tmp_path)
    assert "all but trees" in result.stdout, result.stderr
    assert "No module named 'optree'" in result.stderr


def test_another_series_of_torch_is_a_clear_import_error(installed, tmp_path):
    (tmp_path / "torch.py").write_text(f"__version__ = '{SERIES}0.0+cpu'")
    result = run_python("import stoker", python=installed[0], cwd=tmp_path)
    assert f"ImportError: Stoker was built for torch {SERIES}.*, but torch {SERIES}0.0" in (
        result.stderr
    )


def test_another_patch_release_of_torch_imports(installed, tmp_path):
    source = f"import torch; torch.__version__ = type(torch.__version__)('{SERIES}.9+cpu')"
    result = run_python(f"{source}; import stoker", python=installed[0], cwd=tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("version", "is_found"), [(f"{SERIES}.9", True), ("2.99.0", False)])
def test_the_cmake_package_takes_any_torch_of_its_series(installed, tmp_path, version, is_found):
    header = tmp_path / "include/torch/csrc/api/include/torch/version.h"
    header.parent.mkdir(parents=True)
    parts = zip(["MAJOR", "MINOR", "PATCH"], version.split("."), strict=True)
    header.write_text("".join(f"#define TORCH_VERSION_{name} {part}\n" for name, part in parts))
    (tmp_path / "lib").symlink_to(Path(torch.__file__).with_name("lib"))
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\nproject(user NONE)\nfind_package(stoker QUIET)\n"
        'message(STATUS "found: ${stoker_FOUND}")'
    )
    options = f"-DCMAKE_PREFIX_PATH={installed[2]}", f"-DSTOKER_TORCH_ROOT={tmp_path}"
    assert f"found: {is_found:d}" in run(CMAKE, "-S", tmp_path, "-B", tmp_path / "build", *options)


def test_an_outside_cmake_project_links_it_without_python(installed, tmp_path):
    source, build = (
        shutil.copytree(ROOT / "examples" / "cpp", tmp_path / "source"),
        tmp_path / "build",
    )
    run(CMAKE, "-S", source, "-B", build, f"-DCMAKE_PREFIX_PATH={installed[2]}")
    run(CMAKE, "--build", build, "--target", "gpt")
    libraries = [line.split()[0] for line in run("ldd", build / "gpt").splitlines()]
    assert "libstoker.so" in libraries
    assert not [library for library in libraries if "python" in library]

    output = run(build / "gpt", ROOT / "README.md", "40")
    losses = [float(loss) for loss in re.findall(r"loss (\d\.\d+)\n", output)]
    assert losses[-1] < 0.7 * losses[0]
    assert "agrees with plain PyTorch" in output


def test_make_sets_up_its_own_tools_and_torch_from_an_environment_that_has_both(tmp_path):
    with zipfile.ZipFile(tmp_path / "torch-0.1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(
            "torch-0.1.dist-info/METADATA", "Metadata-Version: 2.1\nName: torch\nVersion: 0.1\n"
        )
        wheel.writestr("torch-0.1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("torch-0.1.dist-info/RECORD", "")
    (tmp_path / "requirements-dev.txt").write_text("ninja")
    (tmp_path / "tools").symlink_to(ROOT / "tools")
    make = "make", "-C", tmp_path, "-f", ROOT / "Makefile", "new/installed", "VENV=new"
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": f"{tmp_path} {Path(sys.prefix, 'wheels')}"}
    run(*make, f"PYTHON={sys.executable}", "TORCH=torch==0.1", **offline)

    assert run(tmp_path / "new/bin/ninja", "--version")
    assert "torch==0.1" in run(tmp_path / "new/bin/pip", "freeze").split()

    run(*make, "TORCH=torch==0.1.*", **offline)
    other = subprocess.run([*make, "TORCH=torch==0.2"], capture_output=True, text=True, check=False)
    assert other.returncode != 0
    assert "new has torch==0.1, not torch==0.2" in other.stderr

    (tmp_path / "new/installed").unlink()
    assert "Installing torch==0.1 " in run(*make, MAKEFLAGS="", **offline)
