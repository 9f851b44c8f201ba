"""The `stoker` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from stoker import _C, _console, _run
from stoker._version import __version__
from stoker.weights import export_weights


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stoker", description="A training accelerator for PyTorch."
    )
    parser.add_argument("--version", action="version", version=f"stoker {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    checkpoint = "a checkpoint, a run's directory for its newest, or a file of weights"

    run = commands.add_parser(
        "run",
        help="run a script, unedited, with Stoker's speed",
        usage="stoker run [-h] (SCRIPT | -m MODULE) [ARGUMENT ...]",
    )
    run.add_argument("-m", dest="is_module", action="store_true", help="a module, as for Python")
    run.add_argument("program", metavar="SCRIPT", help="all that follows it is its own")

    commands.add_parser("info", help="show the hardware, and what Stoker would use on it")

    inspect = commands.add_parser(
        "inspect", help="list a checkpoint's contents and verify its checksums"
    )
    inspect.add_argument("checkpoint", type=Path, help=checkpoint)
    inspect.add_argument("--tensors", action="store_true", help="list every tensor")

    export = commands.add_parser("export", help="write a checkpoint's weights for other programs")
    export.add_argument("checkpoint", type=Path, help=checkpoint)
    export.add_argument(
        "out",
        type=Path,
        help="a .safetensors file, a .pt file, or a folder for PEFT or Transformers",
    )
    export.add_argument("--ema", action="store_true", help="the EMA's weights")
    export.add_argument("--merge", action="store_true", help="merge the adapters into their base")

    report = commands.add_parser("report", help="write one HTML page of a run's curves")
    report.add_argument("run_dir", type=Path)
    report.add_argument(
        "-o", "--output", type=Path, help="default: report.html in the run's directory"
    )
    return parser


def _parse(argv: list[str]) -> argparse.Namespace:
    """What follows a script's name never meets the parser, which would take a `--` out of it."""
    names = (place for place, word in enumerate(argv) if place > 0 and not word.startswith("-"))
    end = next(names, len(argv)) + 1 if argv[:1] == ["run"] else len(argv)
    return _parser().parse_args(argv[:end], argparse.Namespace(scripts_own=argv[end:]))


def _execute(arguments: argparse.Namespace) -> str:
    if arguments.command == "run":
        _run.run([*["-m"] * arguments.is_module, arguments.program, *arguments.scripts_own])
    match arguments.command:
        case "inspect":
            return _C.inspect(arguments.checkpoint, arguments.tensors).rstrip()
        case "export":
            export_weights(
                arguments.checkpoint, arguments.out, arguments.ema, merge=arguments.merge
            )
            return f"Wrote {arguments.out}"
        case "report":
            return f"Wrote {_C.write_report(arguments.run_dir, arguments.output)}"
        case _:
            return _C.system_info()


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        _console.write(f"{_execute(arguments)}\n".encode(errors="replace"))
    except (OSError, ValueError, RuntimeError) as error:
        print(
            f"stoker {arguments.command}: {getattr(error, 'strerror', None) or error}",
            file=sys.stderr,
        )
        return 1
    return 0
