"""The manual's C++ compiles as it stands. test_project.py runs its Python."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from support import ROOT

TORCH_HEADERS = Path(torch.__file__).with_name("include")
INCLUDE = re.compile(r"#include <.*>")

# Each snippet becomes a method of a module, whose fields are the variables that snippets assume.
START = """
struct Model : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& input);
};

struct Snippets : torch::nn::Module {
  std::shared_ptr<Model> model;
  stoker::FusedAdamW optimizer;
  stoker::LRSchedule schedule;
  stoker::EMA ema;
  torch::Tensor inputs, labels, matrix, input, bias;

  // What the manual gives in prose alone.
  std::string in_prose(stoker::Accelerator& accelerator) {
    const double bytes = accelerator.plan()->peak_bytes() + stoker::pool_stats().live_bytes;
    return stoker::format_bytes(bytes) + accelerator.optimizer().name();
  }
"""


def snippets():
    """Each has a #line, so that the compiler's errors point into the manual."""
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text()
        if page.name == "architecture.md":  # Quotes the library's own source.
            continue
        for match in re.finditer(r"```cpp\n(.*?)```", text, re.DOTALL):
            line = text.count("\n", 0, match.start(1)) + 1
            yield f'#line {line} "{page}"\n' + match[1]


@pytest.mark.slow
def test_the_cpp_snippets_compile_against_the_public_headers():
    includes = [line for snippet in snippets() for line in INCLUDE.findall(snippet)]
    methods = [
        f"int snippet_{number}(int argc, char** argv) {{\n{INCLUDE.sub('', snippet)}return 0;\n}}\n"
        for number, snippet in enumerate(snippets())
    ]
    assert len(methods) >= 5
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", "-x", "c++", "-"]
    command += ["-I", ROOT / "include"]
    command += ["-isystem", TORCH_HEADERS, "-isystem", TORCH_HEADERS / "torch/csrc/api/include"]
    source = "\n".join(includes) + START + "".join(methods) + "};\n"
    result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
