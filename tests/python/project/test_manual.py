"""The manual's samples run as they stand. A page's blocks of one language are one program."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from pretrained import save_chat_model
from support import ROOT, run_python

import stoker

pytestmark = pytest.mark.slow

CMAKE = Path(sys.executable).with_name("cmake")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial-cpp.md"
INCLUDE = re.compile(r"#include .*")


def blocks(page, language):
    """Each with the number of its first line."""
    text = page.read_text()
    for match in re.finditer(rf"```{language}\n(.*?)```", text, re.DOTALL):
        yield text.count("\n", 0, match.start(1)) + 1, match[1]


def pages_with(language):
    # That page quotes the library's own source.
    return [
        pytest.param(page, id=page.name)
        for page in PAGES
        if any(blocks(page, language)) and (language, page.name) != ("cpp", "architecture.md")
    ]


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("page", pages_with("python"))
def test_a_pages_python_runs(page, tmp_path):
    source = "\n".join(block for _, block in blocks(page, "python"))
    # Transformers takes a folder of a model's name in place of the model on the Hub.
    for name in set(re.findall(r"HuggingFaceTB/[\w-]+", source)):
        save_chat_model(tmp_path / name)
    result = run_python(source, cwd=tmp_path, HF_HUB_OFFLINE="1")
    assert result.returncode == 0, result.stderr


def test_the_readmes_links_lead_somewhere():
    """`make docs` checks those of the other pages."""
    links = re.findall(r"\]\((?!http)([^)#]+)", (ROOT / "README.md").read_text())
    assert [link for link in links if not (ROOT / link).exists()] == []


def cpp_of(page):
    """With #line, so that the compiler's errors point into the manual."""
    return "".join(f'#line {line} "{page}"\n{block}' for line, block in blocks(page, "cpp"))


def one_program_of(pages):
    """torch's headers take most of a compilation, so the pages share one. PAGE chooses which runs.

    The tutorial is a whole program. Any other page is the body of a `main`.
    """
    includes = ["#include <stoker/stoker.h>", "#include <torch/torch.h>", "#include <iostream>"]
    programs, choices = [], []
    for number, page in enumerate(pages):
        includes += INCLUDE.findall(cpp_of(page))
        source = INCLUDE.sub("", cpp_of(page))
        if page != TUTORIAL:
            source = f"int main(int argc, char** argv) {{\n{source}return 0;\n}}"
        programs.append(f"namespace page_{number} {{\n{source}\n}}")
        choices.append(f'if (page == "{page.name}") return page_{number}::main(argc, argv);')
    main = ["int main(int argc, char** argv) {", 'const std::string page = std::getenv("PAGE");']
    return "\n".join([*includes, *programs, *main, *choices, "return 2;", "}"])


def test_the_cpp_builds_as_the_tutorial_says_and_runs(tmp_path, monkeypatch):
    pages = [each.values[0] for each in pages_with("cpp")]
    assert TUTORIAL in pages
    assert len(pages) >= 4
    ((_, project),) = blocks(TUTORIAL, "cmake")
    (tmp_path / "CMakeLists.txt").write_text(project)
    (tmp_path / "train.cpp").write_text(one_program_of(pages))
    shutil.copy(ROOT / "examples/cpp/gpt.h", tmp_path)
    run(CMAKE, "-B", "build", f"-DCMAKE_PREFIX_PATH={stoker.cmake_prefix_path}", cwd=tmp_path)
    run(CMAKE, "--build", "build", cwd=tmp_path)

    def run_page(page, *arguments):
        monkeypatch.setenv("PAGE", page.name)
        (tmp_path / page.stem).mkdir(exist_ok=True)
        return run(tmp_path / "build/train", *arguments, cwd=tmp_path / page.stem)

    for page in set(pages) - {TUTORIAL}:
        run_page(page)
    (loss,) = re.findall(r"val_loss (\S+)", run_page(TUTORIAL, TUTORIAL, "20"))
    assert float(loss) < 4  # It starts near ln 256, which is 5.5.
    assert "update-00000020" in run_page(TUTORIAL, TUTORIAL, "20"), "it did not resume"
