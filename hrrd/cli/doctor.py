"""`hrrd doctor`: which sources of data work on this host, and how to fix the others."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from hrrd.doctor.diagnosis import diagnose
from hrrd.doctor.selftest import run_selftest
from hrrd.errors import UsageError
from hrrd.host.files import PROC_ROOT, SYS_ROOT
from hrrd.text.doctor import render_diagnosis


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print everything, as a bug report should have it")
    parser.add_argument("--selftest", action="store_true", help="also prove that perf events behave as hrrd expects")
    parser.add_argument("--sys-root", type=Path, default=SYS_ROOT, metavar="DIR", help="where sysfs is")


def run(args: argparse.Namespace) -> int:
    """A diagnosis of a broken host is still a diagnosis, so only a failed self-test is a failure."""
    if not args.sys_root.is_dir():
        raise UsageError(f"--sys-root {args.sys_root} is not a folder")
    checks = run_selftest() if args.selftest else []  # it forks, so it goes before the GPUs' threads start
    diagnosis = diagnose(PROC_ROOT, args.sys_root) | ({"selftest": checks} if args.selftest else {})
    print(json.dumps(diagnosis, indent=1) if args.json else "\n".join(render_diagnosis(diagnosis)))
    return int(any(check["result"] == "failed" for check in checks))
