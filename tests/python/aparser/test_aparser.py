"""Dataclasses from flags and files."""

import enum
import json
import random
import shlex
from dataclasses import asdict, dataclass, field, make_dataclass
from pathlib import Path
from typing import Any, Literal

import pytest
import torch
import yaml
from support import ROOT

import stoker
from stoker.aparser import Argu, ConfigError, DataClassArgumentParser


class Mode(enum.Enum):
    FAST = "fast-path"
    EXACT = "exact"


@dataclass
class Lora:
    rank: int = 8
    dropout: float = 0.0
    merge: bool = True


@dataclass
class Run:
    learning_rate: float = Argu(["--lr", "-l"], "Peak rate, 100% after warm-up.", 1e-3)
    name: str = "run"
    epochs: int = 1
    use_amp: bool = True
    resume: bool | None = None
    format: Literal["nf4", "q8_0"] = "nf4"
    mode: Mode = Mode.FAST
    layers: list[int] = Argu(default=[1, 2])  # noqa: RUF009
    output: Path | None = None
    lora: Lora = field(default_factory=lambda: Lora(rank=4))


@dataclass
class Training:
    accelerator: stoker.AcceleratorConfig = field(default_factory=stoker.AcceleratorConfig)
    optimizer: stoker.OptimizerConfig = field(default_factory=stoker.OptimizerConfig)
    loss_scale: stoker.LossScaleConfig | None = None


CLEAN = """\
learning_rate: 0.0003
name: café
epochs: 10
use_amp: false
format: q8_0
mode: exact
layers: [3, 4]
lora:
  dropout: 0.1
"""
VALUES = yaml.safe_load(CLEAN)
WANTED = Run(3e-4, "café", 10, False, None, "q8_0", Mode.EXACT, [3, 4], None, Lora(4, 0.1))


def parse(line, kind=Run, **options):
    return DataClassArgumentParser(kind).parse_args_into_dataclasses(shlex.split(line), **options)[
        0
    ]


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, text, encoding="utf-8"):
        Path(name).write_bytes(text.encode(encoding))
        return name

    return write


@pytest.mark.parametrize(
    ("line", "changes"),
    [
        ("", {}),
        ("--learning-rate 3e-4", {"learning_rate": 3e-4}),
        ("--learning_rate=2 --Epochs 1e3", {"learning_rate": 2.0, "epochs": 1000}),
        ("--lr -1e-3", {"learning_rate": -1e-3}),
        ("-l 1 --lr 2", {"learning_rate": 2.0}),
        ("--name 010 --epochs 1_000", {"name": "010", "epochs": 1000}),
        ("--name=--a_b", {"name": "--a_b"}),
        ("--name ''", {"name": ""}),
        ("--name [1]", {"name": "[1]"}),
        ("--no-use-amp --resume", {"use_amp": False, "resume": True}),
        ("--no_use_amp --no-resume", {"use_amp": False, "resume": False}),
        ("--no-use_amp --use_amp", {}),
        ("--use-amp no --resume False", {"use_amp": False, "resume": False}),
        ("--resume true --resume None", {}),
        ("--format Q8_0 --mode EXACT", {"format": "q8_0", "mode": Mode.EXACT}),
        ("--mode exact --mode fast_path", {}),
        ("--layers 3 -4 5", {"layers": [3, -4, 5]}),
        ("--layers 3", {"layers": [3]}),
        ("--layers [3,4]", {"layers": [3, 4]}),
        ("--layers", {"layers": []}),
        ("--output 'my runs/a'", {"output": Path("my runs/a")}),
        ("--lora.dropout .5 --no-lora.merge", {"lora": Lora(4, 0.5, False)}),
        ("--lora.no_merge", {"lora": Lora(4, merge=False)}),
    ],
)
def test_flags(line, changes):
    assert repr(parse(line)) == repr(Run(**changes))


@pytest.mark.parametrize(
    ("hint", "words", "in_yaml", "wanted"),
    [
        (int | str, "12", "12", 12),
        (str | float, "auto", "auto", "auto"),
        (int | float, "2.0", "2.0", 2.0),
        (int, str(2**64 - 1), "0xffffffffffffffff", 2**64 - 1),
        (float, "-inf", "-.inf", float("-inf")),
        (str | None, "None", "~", None),
        (str, "no", "no", "no"),
        (str, "1.10", "1.10", "1.10"),
        (Literal["none", "mean"] | None, "none", "none", "none"),
        (Literal["auto", True, 2], "true", "yes", True),
        (bool | Literal["auto"], "auto", "auto", "auto"),
        (str | list[str], "a b", "[a, b]", ["a", "b"]),
        (list[str] | None, "null", "", None),
        (tuple[float, int], "1 2", "!!python/tuple [1, 2]", (1.0, 2)),
        (tuple[int, ...], "1", "[1]", (1,)),
        (list[Mode], "exact", "[EXACT]", [Mode.EXACT]),
        (dict[int, float], """'{"1": 2}'""", "{1: 2}", {1: 2.0}),
        (dict[str, Any], """'{"a": [3e-4, "1"]}'""", "{a: [3e-4, '1']}", {"a": [3e-4, "1"]}),
        (list[Lora], """'[{"rank": 2}]'""", "[{rank: 2}]", [Lora(2)]),
        (str | None, "none", "none", "none"),
        (str | list[str] | None, "null", "None", None),
        (int | None, "none", "none", None),
        (bool, "t", "Y", True),
        (list[str], "[CLS]", "['[CLS]']", ["[CLS]"]),
        (list[int] | list[float], "0.5 2", "[0.5, 2]", [0.5, 2.0]),
        (
            Any,
            "no off 0x10 none 1.2.X",
            "[no, off, 0x10, none, 1.2.X]",
            [False, False, 16, "none", "1.2.X"],
        ),
        (dict[str, Any], """'{"a": false}'""", "{a: no}", {"a": False}),
        (Any, ".inf inf", "[.inf, inf]", [float("inf"), "inf"]),
        (torch.dtype, "bf16", "bfloat16", torch.bfloat16),
        (torch.device, "cpu", "cpu", torch.device("cpu")),
    ],
)
def test_each_type_from_a_flag_and_from_yaml(hint, words, in_yaml, wanted, write):
    kind = make_dataclass("One", [("value", hint)])
    assert repr(parse(f"--value {words}", kind).value) == repr(wanted)
    (read,) = DataClassArgumentParser(kind).parse_yaml_file(write("a.yaml", f"value: {in_yaml}"))
    assert repr(read.value) == repr(wanted)


def test_any_values_come_back_from_each_source(write):
    generator = random.Random(0)
    parser = DataClassArgumentParser(Run)
    for _ in range(40):
        name = "".join(generator.choices("a1 #'\"\\:é.e-\n@", k=generator.randint(0, 6)))
        values = {"name": name, "learning_rate": 10 ** generator.uniform(-20, 20)}
        words = [f"--{key}={value}" for key, value in values.items()]
        results = [
            parser.parse_dict(values),
            parser.parse_json_file(write("a.json", json.dumps(values))),
            parser.parse_yaml_file(write("a.yaml", yaml.dump(values))),
            parser.parse_args_into_dataclasses(words),
            parser.parse_args_into_dataclasses(["@" + write("a.args", shlex.join(words))]),
        ]
        assert results == [(Run(**values),)] * 5
    assert parser.parse_dict(asdict(WANTED)) == parser.parse_dict(vars(WANTED)) == (WANTED,)


def test_the_command_line_wins_wherever_it_stands(write):
    write("base.yml", "name: base\nepochs: 2\nlr: 1\nlayers: [7]\nlora: {rank: 1, dropout: 0.5}")
    write("next.JSON", '{"epochs": 3, "learning-rate": 2, "lora.rank": 2, "use_amp": false}')
    write("a.args", "--config next.JSON --lr 3 --layers 8 9")
    run = parse("--layers 5 --use-amp @a.args", config_files=["base.yml"])
    assert run == Run(3, "base", 3, layers=[5], lora=Lora(2, 0.5))


def test_argument_files(write, tmp_path):
    (tmp_path / "more").mkdir()
    write("more/b.args", "--epochs 3")
    text = '# Start.\r\n--name "a \\"b\\""\' c\'#1 # End.\r\n--output \\\r\n data\\my\\ run @b.args'
    run = parse("", args_filename=write("more/a.args", text, "utf-8-sig"))
    assert (run.name, run.output, run.epochs) == ('a "b" c#1', Path("data\\my run"), 3)


def test_several_configs_and_arguments_of_argparse():
    parser = DataClassArgumentParser([Run, stoker.AcceleratorConfig])
    parser.add_argument("--dry_run", action="store_true")
    words = ["--epochs", "2", "--no-verbose", "--dry_run", "--other_flag", "1"]
    run, config, extra, rest = parser.parse_args_into_dataclasses(words, True)
    assert (run, config) == (Run(epochs=2), stoker.AcceleratorConfig(verbose=False))
    assert (vars(extra), rest) == ({"dry_run": True}, ["--other_flag", "1"])
    assert parser.parse_dict({"other": 1, "epochs": 2}, allow_extra_keys=True)[0] == run
    with pytest.raises(TypeError, match="two options are called 'learning_rate'"):
        DataClassArgumentParser([Run, stoker.SchedulerConfig])


def test_fields_win_over_the_parsers_own_flags():
    kind = make_dataclass("Own", [("config", str), ("cuda", bool, True), ("no_cuda", bool, False)])
    assert parse("--config small --no-cuda", kind) == kind("small", True, True)


def test_optional_sections_and_derived_fields():
    @dataclass
    class Derived:
        steps: int = 100
        warmup: int | None = None

        def __post_init__(self):
            self.warmup = self.warmup or self.steps // 10

    fields = [("a", Derived, field(default_factory=Derived)), ("b", Lora | None, None)]
    kind = make_dataclass("Outer", fields)
    assert parse("--a.steps 50", kind) == kind(Derived(50, 5), None)
    assert parse("--b.rank 2", kind).b == Lora(2)
    assert DataClassArgumentParser(kind).parse_dict({"b": {}})[0].b == Lora()


def test_stokers_own_configs():
    flags = (
        "--accelerator.dtype bf16 fp32 --accelerator.no-compile --accelerator.tf32 off "
        "--accelerator.max-grad-norm 5e-1 --accelerator.compile-mode 3 --optimizer.name lion "
        "--optimizer.betas 0.8 0.9 --optimizer.scheduler.scheduler_type cosine "
        "--optimizer.scheduler.steps 1e3 --loss-scale.growth-interval 7"
    )
    config = {"compile": False, "tf32": False, "max_grad_norm": 0.5, "compile_mode": "3"}
    assert parse(flags, Training) == Training(
        stoker.AcceleratorConfig(dtype=["bf16", "fp32"], **config),
        stoker.OptimizerConfig(
            "lion", {"betas": [0.8, 0.9]}, stoker.SchedulerConfig("cosine", steps=1000)
        ),
        stoker.LossScaleConfig(growth_interval=7),
    )


def test_an_option_that_is_text_keeps_its_digits():
    config = parse("--save-every 1e2 --run-dir 007 --no-resume", stoker._C.TrainerConfig)
    assert (config.save_every, config.run_dir, config.resume) == (100, "007", False)


def test_it_reads_the_json_that_stokers_configs_write(write):
    config = stoker.AcceleratorConfig(dtype="bf16", grad_accum_steps=4)
    parser = DataClassArgumentParser(stoker.AcceleratorConfig)
    assert parser.parse_json_file(write("a.json", config.to_json())) == (config,)
    file = ROOT / "tests/fixtures/optimizer_v1.json"
    (read,) = DataClassArgumentParser(stoker.OptimizerConfig).parse_json_file(file)
    assert json.loads(read.to_json()) == json.loads(
        stoker.OptimizerConfig.from_json(file).to_json()
    )


def test_help(capsys):
    with pytest.raises(SystemExit) as exit:
        parse("--help")
    shown = " ".join(capsys.readouterr().out.split())
    assert exit.value.code == 0
    for part in ("100% after warm-up. (default: 0.001)", "{nf4,q8_0}", "--no-use-amp", "--config"):
        assert part in shown
    assert "--lora.rank VALUE (default: 4)" in shown


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "  \n\n"])
@pytest.mark.parametrize("name", ["a.yaml", "a.json"])
def test_files_as_editors_save_them(encoding, newline, name, write):
    text = CLEAN if name == "a.yaml" else json.dumps(VALUES, indent="\t", ensure_ascii=False)
    assert parse(f"--config {write(name, text.replace(chr(10), newline), encoding)}") == WANTED


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("0.0003", "3e-4"),
        ("0.0003", "+3.E-04  # Peak."),
        ("10", "010"),
        ("10", "10.0"),
        ("false", "No"),
        ("false", "OFF"),
        ("q8_0", "'Q8_0'"),
        ("café", '"caf\\xe9"'),
        ("learning_rate", "Learning-Rate"),
        ("learning_rate", "---\n# A run.\nlr"),
        ("[3, 4]", "\n- 3\n- 4"),
        ("lora:\n  ", "lora."),
        ("dropout: 0.1", "<<: &base {dropout: 1e-1, rank: 3}\n  rank: 4\n...\n---"),
        ("mode:", "output:\nresume: NULL\nmode:"),
    ],
)
def test_yaml_as_people_type_it(clean, typed, write):
    assert parse(f"--config {write('a.yaml', CLEAN.replace(clean, typed))}") == WANTED


def test_an_empty_file_or_section_gives_the_defaults(write):
    for text in ("", "# Nothing yet.", "lora:\n  # rank: 2"):
        assert parse(f"--config {write('a.yaml', text)}") == Run()


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(50))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(5000))
WRONG_FILES = [
    ("a.yaml", "lerning_rate: 1", "unknown key 'lerning_rate'; did you mean 'learning_rate'"),
    ("a.json", '{"lora": {"rnak": 1}}', "'lora.rnak'; did you mean 'lora.rank'"),
    ("a.yaml", "rank: 1", "did you mean 'lora.rank'"),
    ("a.yaml", "epochs: ten", "'epochs' must be an integer, but got 'ten'"),
    ("a.yaml", "epochs: 1.5", "'epochs' must be an integer"),
    ("a.yaml", "epochs: true", "'epochs' must be an integer"),
    ("a.yaml", "epochs:", "'epochs' must be an integer, but got None"),
    ("a.yaml", "lr: 0,001", "'learning_rate' must be a number, but got '0,001'"),
    ("a.json", '{"epochs": "3"}', "got '3'; write it without quotes"),
    ("a.json", '{"epochs": true}', "'epochs' must be an integer, but got True"),
    ("a.json", '{"use_amp": 1}', "'use_amp' must be true or false"),
    ("a.json", '{"name": 3}', "'name' must be text"),
    ("a.yaml", "layers: [1, b]", r"'layers\[1\]' must be an integer"),
    ("a.yaml", "layers: 3", "'layers' must be a list"),
    ("a.yaml", "mode: slow", "must be one of fast-path, exact, but got 'slow'"),
    ("a.yaml", "lora: 3", "'lora' must be a Lora"),
    ("a.yaml", "accelerator: {tf32: 2}", "'accelerator.tf32'.*True or False"),
    ("a.yaml", "accelerator: {grad_accum_steps: 0}", "grad_accum_steps must be.*1 or more"),
    ("a.yaml", "optimizer: {name: lion, eps: 1}", "unknown option 'eps'"),
    ("a.yaml", "epochs: 1\nepochs: 2", "line 2.*'epochs' is given twice"),
    ("a.yaml", "lr: 1\nLearning_Rate: 2", "'learning_rate' is given twice"),
    ("a.yaml", "lora:\n\trank: 1", "line 2.*tab; use spaces"),
    ("a.yaml", "name:\xa0a\nepochs: 1", r"'name:\\xa0a' needs a plain space"),
    ("a.yaml", "lora:\n\xa0epochs: 1", r"unknown key '\\xa0epochs'"),
    ("a.yaml", "```yaml\nepochs: 1\n```", "line 1.*in '```yaml'"),
    ("a.yaml", "lr: 1" + "0" * 400, "'learning_rate' must be a number"),
    ("a.yaml", "epochs=1", "expected keys with values, but got 'epochs=1'"),
    ("a.yaml", "epochs: 1\n---\nepochs: 2", "line 3.*second document"),
    ("a.yaml", "name: !!python/name:os.getcwd", "the tag .*os.getcwd is not read"),
    ("a.yaml", "name: \x01", "invalid YAML"),
    ("a.json", '{"epochs": 1,}', "invalid JSON at line 1"),
    ("a.json", "[1]", "expected keys with values"),
    ("a.yaml", "layers: &a [*a]", "holds itself"),
    ("a.yaml", LAUGHS, "more than 200000 values"),
    ("a.yaml", CHAIN, "nested more than 64 deep"),
    ("a.yaml", "layers: " + "[" * 65 + "]" * 65, "nested more than 64 deep"),
    ("a.yaml", "layers: " + "[" * 500_000, "nest"),
    ("a.json", "[" * 500_000, "nested more than 64 deep"),
    ("a.yaml", "#" * 2**21, "over 1048576 bytes"),
    ("a.args", "--epochs ten", "'epochs' must be an integer"),
    ("a.args", "--epoch 1", "did you mean '--epochs'"),
    ("a.args", "\n--name 'open", "quote on line 2 is never closed"),
    ("a.args", "@a.args @a.args", "does one name itself"),
    ("a.args", "--use-amp " * 20_000, "10000 words"),
]


@pytest.mark.parametrize(("name", "text", "message"), WRONG_FILES, ids=[x[2] for x in WRONG_FILES])
def test_a_wrong_file_is_named_with_the_cause(name, text, message, write):
    write(name, text)
    with pytest.raises(ConfigError, match=f"^{name}: .*{message}"):
        parse(f"@{name}" if name == "a.args" else f"--config {name}", [Run, Training])


def test_a_file_that_is_missing_or_in_another_encoding(write):
    for line in ("--config none.yaml", "--config none.json", "@none.args"):
        with pytest.raises(FileNotFoundError, match="none"):
            parse(line)
    with pytest.raises(ConfigError, match=r"a\.yaml: line 2 is not UTF-8"):
        parse(f"--config {write('a.yaml', CLEAN, 'cp1252')}")


def test_a_file_whose_end_a_crash_has_zeroed_is_refused(write):
    cut_short = write("a.args", "--name run" + "\0" * 6)
    with pytest.raises(ConfigError, match=r"a\.args: it is not text"):
        parse(f"@{cut_short}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--learning-rte 1", "unknown flag '--learning-rte'; did you mean '--learning-rate'"),
        ("--epochs", "--epochs: expected one argument"),
        ("--epochs x", "the command line: 'epochs' must be an integer, but got 'x'"),
        ("--resume maybe", "must be true or false or None"),
        ("--no-resume=1", "--no-resume"),
        ("--name a b", "'b' belongs to no flag"),
        ("--layers [a,b]", "not one word of JSON"),
        ("--layers 1,2", r"'layers\[0\]' must be an integer, but got '1,2'"),
    ],
)
def test_a_wrong_flag_raises_and_does_not_exit(line, message):
    with pytest.raises(ConfigError, match=message):
        parse(line)


def test_what_is_required_or_cannot_be_parsed():
    with pytest.raises(ConfigError, match="'a', 'b' must be given"):
        parse("", make_dataclass("Two", [("a", int), ("b", bool)]))
    with pytest.raises(TypeError, match="expected a dataclass"):
        DataClassArgumentParser(Run())
    looped = {}
    looped["value"] = looped
    with pytest.raises(ValueError, match="nested more than 64 deep"):
        DataClassArgumentParser(make_dataclass("Open", [("value", dict)])).parse_dict(looped)


def test_a_default_of_none_makes_a_field_optional():
    kind = make_dataclass("Loose", [("a", int, None), ("b", str, None), ("c", Lora, None)])
    assert DataClassArgumentParser(kind).parse_dict(asdict(kind())) == (kind(),)


@pytest.mark.parametrize("extra", [{}, {"unknown": 1}])
def test_configs_in_unions_and_lists(extra):
    other = make_dataclass("Other", [("size", int, 1)])
    kind = make_dataclass("Both", [("one", Lora | other), ("many", dict[str, list[Lora]])])
    values = {"one": {"size": 2, **extra}, "many": {"a": [{"rank": 2, **extra}]}}
    (read,) = DataClassArgumentParser(kind).parse_dict(values, allow_extra_keys=bool(extra))
    assert read == kind(other(2), {"a": [Lora(2)]})


def test_metadata_is_honoured_or_refused():
    def having(**metadata):
        return make_dataclass("One", [("x", int, field(default=1, metadata=metadata))])

    inner = having(choices=[1, 2], required=True)
    kind = make_dataclass("Outer", [("a", inner, field(default_factory=inner))])
    assert parse("--a.x 2", kind).a.x == 2
    for line, message in [("", "must be given"), ("--a.x 3", "one of 1, 2, but got 3")]:
        with pytest.raises(ConfigError, match=message):
            parse(line, kind)
    with pytest.raises(TypeError, match="'x' has action='count'"):
        DataClassArgumentParser(having(action="count"))


def test_what_argparse_would_get_wrong_is_refused():
    parser = DataClassArgumentParser(Run)
    with pytest.raises(TypeError, match="cannot set lr=5"):
        parser.set_defaults(lr=5.0)
    for method in (parser.parse_args, parser.parse_known_args, parser.parse_intermixed_args):
        with pytest.raises(TypeError, match="call parse_args_into_dataclasses"):
            method([])


@pytest.mark.parametrize("text", ["--layers 1 2", "--use-amp", "@inner.args"])
def test_a_flag_in_a_file_takes_no_words_from_outside(text, write):
    write("inner.args", "--layers 1 2")
    parser = DataClassArgumentParser(Run)
    parser.add_argument("input")
    run, extra = parser.parse_args_into_dataclasses(["@" + write("a.args", text), "3"])
    assert (run, vars(extra)) == (Run(), {"input": "3"})
