"""Boots a stock Debian kernel, with stand-in Intel GPUs or on arm64, and runs the guest tests or a command in it."""

import argparse
import sys
from pathlib import Path

from tests.lab import kernels, machine
from tests.lab.arm64 import machine as arm64_machine
from tests.lab.arm64 import supplies as arm64_supplies
from tests.lab.kernels import FLAVOURS
from tests.lab.suites import run_tests
from tests.lab.tools import LabError


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.lab", description=__doc__)
    parser.add_argument("--arch", choices=("x86-64", "arm64"), default="x86-64", help="default: x86-64")
    parser.add_argument("--kernel", choices=FLAVOURS, help="default: each in turn for the tests, 6.12 for a command")
    parser.add_argument("--cpus", type=int, default=2, help="default: 2")
    parser.add_argument("--share", type=Path, metavar="DIR", help="on arm64, run in a copy of DIR, and copy it back")
    parser.add_argument("command", nargs="*", metavar="-- COMMAND", help="run as root; on x86-64 in the present folder")
    args = parser.parse_args()
    if args.arch == "arm64" and not args.command:
        parser.error("--arch arm64 needs a command; its tests are tests/lab/test_arm64.py")
    if args.share and not (args.arch == "arm64" and args.share.is_dir()):
        parser.error("--share takes an existing folder, and goes with --arch arm64")
    return args


def main():
    args = parse_arguments()
    versions = [args.kernel] if args.kernel else ["6.12"] if args.command else list(FLAVOURS)
    if problem := (arm64_supplies if args.arch == "arm64" else kernels).missing_requirement():
        sys.exit(problem)
    try:
        if args.arch == "arm64":
            guest = arm64_supplies.prepare(versions[0])
            return arm64_machine.boot(guest, args.command, folder=args.share, cpus=args.cpus)
        if args.command:
            return machine.boot(kernels.prepare(versions[0]), args.command, cpus=args.cpus)
        return max(run_tests(version) for version in versions)
    except LabError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    sys.exit(main())
