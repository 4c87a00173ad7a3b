"""The command-line entry point. Commands import heavy libraries lazily, so --help and usage errors are fast."""

import argparse
import os
import signal
import sys
import threading
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

from stancelab import __version__
from stancelab.errors import StanceError, escape_control_characters

_COMMAND_NAMES = ("train", "predict", "score", "report", "sample", "agree", "estimate", "serve")
_EXAMPLES = """examples:
  stancelab predict zero-shot posts.csv --target "Rent control" -o labelled.xlsx
  stancelab sample posts.csv -n 300 --coders 2 -o coding
  stancelab agree coding/*.xlsx -o coded.xlsx
  stancelab train data=custom data.train=coded.xlsx experiment=best hydra.run.dir=my-run
  stancelab estimate my-run posts.csv --coded coded.xlsx -o shares.html
  stancelab report my-run
  stancelab serve my-run --posts posts.csv
"""


class _StoreOnceAction(argparse.Action):
    """An action that stores a value and, unlike argparse's default action, rejects a repeated option."""

    _is_set = False

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: Any, values: Any, option_string: str | None = None
    ) -> None:
        if self.option_strings and self._is_set:
            previous_values = getattr(namespace, self.dest)
            raise argparse.ArgumentError(self, f"may be given only once, got {previous_values!r} and {values!r}")
        self._is_set = True
        setattr(namespace, self.dest, values)


class _ArgumentParser(argparse.ArgumentParser):
    """A parser for one command line, whose options, and those of its subcommands, are stored once by default."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register("action", None, _StoreOnceAction)


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = _ArgumentParser(
        "stancelab",
        description="Stance detection: is this post for, against or neutral about this target?",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"stancelab {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    if argv and argv[0] in _COMMAND_NAMES:
        _import_command(argv[0]).add_parser(subparsers)
        # Intermixed parsing allows a positional argument after an option.
        return subparsers.choices[argv[0]].parse_intermixed_args(argv[1:])
    for name in _COMMAND_NAMES:
        _import_command(name).add_parser(subparsers)
    return parser.parse_args(argv)


def _import_command(name: str) -> ModuleType:
    return import_module(f"stancelab.commands.{name}")


def _dispatch_command(argv: Sequence[str]) -> None:
    # Hydra parses the arguments of `train`.
    arguments = list(argv[1:]) if argv and argv[0] == "train" else _parse_arguments(argv)
    _import_command(argv[0]).run_command(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, which defaults to `sys.argv[1:]`, and return its exit code."""
    from stancelab.utils.runtime import configure_cli_process

    configure_cli_process()
    if threading.current_thread() is threading.main_thread():
        # Raising SystemExit on SIGTERM unwinds the stack, which removes temporary files.
        signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        _dispatch_command(sys.argv[1:] if argv is None else argv)
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Redirect stdout, or Python's flush at exit would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (StanceError, OSError) as error:
        print(escape_control_characters(f"error: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0
