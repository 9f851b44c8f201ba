"""The headers that are installed. Whatever is added here must be supported for good."""

import re

from support import ROOT

FOLDER = ROOT / "include" / "stoker"
PUBLIC = {
    "accelerator.h",
    "arguments.h",
    "averages.h",
    "checkpoints.h",
    "core/errors.h",
    "core/host.h",
    "core/model.h",
    "core/options.h",
    "core/state.h",
    "core/tree.h",
    "data.h",
    "distributed.h",
    "enable.h",
    "hardware.h",
    "kernels.h",
    "logging.h",
    "memory.h",
    "optimizer_options.h",
    "optimizers.h",
    "precision.h",
    "profiling.h",
    "quantization.h",
    "report.h",
    "stoker.h",
    "trainer.h",
    "trees.h",
    "verify.h",
}


def included_by(header):
    return set(re.findall(r'#include ["<]stoker/(.+)[">]', (FOLDER / header).read_text()))


def test_only_these_headers_are_public():
    assert {str(path.relative_to(FOLDER)) for path in FOLDER.rglob("*.*")} == PUBLIC


def test_they_need_no_other_and_stoker_h_has_them_all():
    reached = {"stoker.h"}
    while more := {each for header in reached for each in included_by(header)} - reached:
        assert more <= PUBLIC
        reached |= more
    assert reached == PUBLIC
