import json
import math
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from runs import flip_byte, make_trainer
from safetensors.torch import load_file
from support import assert_identical

import stoker
from stoker.cli import main


@pytest.fixture
def run(tmp_path):
    (trainer := make_trainer(run_dir=tmp_path, epochs=2, log_every=1, averaged=True)).fit()
    return trainer


def test_info_through_the_installed_command():
    command = Path(sys.executable).with_name("stoker")
    output = subprocess.run([command, "info"], capture_output=True, text=True, check=True).stdout
    assert torch.__version__.partition("+")[0] in output
    assert re.search(rf"cores +{stoker.detect_memory().cores} usable", output), output


def test_inspect_lists_and_verifies(run, tmp_path, capsys):
    assert main(["inspect", str(tmp_path), "--tensors"]) == 0
    output = capsys.readouterr().out
    for fact in (
        "update-00000010",
        "updates=10",
        "kind='adamw'",
        "0.weight  Float [33, 12]",
        "match",
    ):
        assert fact in output
    rows = re.findall(r"^(  \w\S* +)(.*)", output, re.MULTILINE)
    assert len({len(name) for name, _ in rows}) == 1
    assert all(facts for _, facts in rows)
    flip_byte(tmp_path / "checkpoints/update-00000010/ema.safetensors")
    assert main(["inspect", str(tmp_path)]) == 1
    assert "'ema.safetensors' does not match its checksum" in capsys.readouterr().err


def test_export_gives_plain_or_averaged_weights(run, tmp_path):
    assert main(["export", str(tmp_path), str(tmp_path / "plain.pt")]) == 0
    assert_identical(
        torch.load(tmp_path / "plain.pt", weights_only=True), dict(run.model.state_dict())
    )
    assert main(["export", str(tmp_path), str(tmp_path / "ema.safetensors"), "--ema"]) == 0
    assert_identical(load_file(tmp_path / "ema.safetensors"), run.ema.state_dict()["averages"])
    assert main(["inspect", str(tmp_path / "plain.pt")]) == 0


def test_errors_are_one_line(tmp_path, capsys):
    make_trainer(run_dir=tmp_path / "run").fit()
    (tmp_path / "metrics.jsonl").write_text("step,loss\n1,2\n")
    for arguments, message in [
        (["inspect", "absent"], "'absent': No such file"),
        (["inspect", tmp_path], "cannot find a checkpoint"),
        (["export", tmp_path / "run", tmp_path / "out", "--ema"], "has no EMA"),
        (["export", tmp_path / "run", tmp_path], "Is a directory"),
        (["report", "absent"], "metrics.jsonl': No such file"),
        (["report", tmp_path], "must be JSON Lines"),
    ]:
        assert main([*map(str, arguments)]) == 1
        error = capsys.readouterr().err
        assert message in error
        assert error.count("\n") == 1


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= dict(attrs).keys()

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_keeps_names_as_text(run, tmp_path):
    name = "<script>alert('x')</script>"
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write(json.dumps({"step": 11, name: 1e300, "loss": None}) + '\n{"torn')
    assert main(["report", str(tmp_path)]) == 0
    page = Page(tmp_path / "report.html")
    assert page.tags.count("svg") == 5
    assert "script" not in page.tags
    assert not page.attributes & {"src", "href"}
    for fact in (
        name,
        "val_loss",
        "(1 not finite)",
        "lines of the log: 1",
        f"{run.history['val_loss'][-1]:.5g}",
    ):
        assert fact in page.text


def test_a_long_log_makes_a_small_page_that_keeps_its_spike(tmp_path):
    lines = [
        json.dumps({"step": step, "loss": 9 if step == 31_337 else math.sin(step)})
        for step in range(50_000)
    ]
    (tmp_path / "metrics.jsonl").write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    text = stoker.write_report(tmp_path, tmp_path / "page.html").read_text()
    assert len(text) < 30_000
    curve = text.split("class='c0'><path d='")[1].split("'")[0]
    assert min(float(point.split()[1]) for point in curve.split("L")[1:]) < 50
