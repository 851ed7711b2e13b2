"""The `hrrd` command. Each command is a module with `add_arguments(parser)` and `run(args) -> int`."""

from __future__ import annotations

import argparse
import importlib
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from hrrd import __version__
from hrrd.errors import HrrdError, UsageError
from hrrd.text.terminal import printable

COMMANDS = {
    "record": "capture a command or a running process into an archive",
    "serve": "capture chosen processes all the time, and serve Prometheus metrics",
    "report": "summarise an archive by process, thread and function",
    "dump": "show every thread's stack, now or at a past moment",
    "export": "write an archive as a web page, or for pprof, Perfetto, flame graph tools or SQL",
    "diff": "compare two archives, time ranges or ranks",
    "top": "watch a running daemon's GPUs and processes",
    "archive": "list, verify, repair, prune, pin or pack archives",
    "engines": "show the GPUs' engines and the processes that use them",
    "doctor": "say which sources of data work on this host, and how to fix the others",
    "watch": "record every access to a variable, with its thread and stack",
    "iket": "verify the patches that NVIDIA's in-kernel tracer made",
}


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors are in the style of hrrd's other messages."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="hrrd", description="An always-on CPU and GPU flight recorder.")
    parser.add_argument("--version", action="version", version=f"hrrd {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in argv[:1]:  # import only the command that runs, which keeps start-up short
            module = importlib.import_module(f"hrrd.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(_with_times_attached(argv) or ["--help"])


def _with_times_attached(argv: Sequence[str]) -> list[str]:
    """argparse would take the value in `--since -10m` for an option."""
    words: list[str] = []
    for word in argv:
        if (
            words
            and re.fullmatch(r"--(([ab]-)?(since|until)|at)", words[-1])
            and words[0] != "record"
            and word[1:2].isdigit()
        ):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = _parse(sys.argv[1:] if argv is None else argv)
        exit_code: int = args.run(args)
        if sys.stdout:
            sys.stdout.flush()
    except HrrdError as error:
        print(f"hrrd: {printable(str(error))}", file=sys.stderr)
        return error.exit_code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        return 128 + signal.SIGPIPE
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        print(f"hrrd: {printable(place)}{error.strerror or error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return exit_code
