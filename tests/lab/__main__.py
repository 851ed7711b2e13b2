"""Boots a stock Debian kernel with stand-in Intel GPUs, and runs the guest tests or a command in it."""

import argparse
import sys

from tests.lab.kernels import FLAVOURS, LabError, missing_requirement, prepare
from tests.lab.machine import boot
from tests.lab.suites import run_tests


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.lab", description=__doc__)
    parser.add_argument("--kernel", choices=FLAVOURS, help="default: each in turn for the tests, 6.12 for a command")
    parser.add_argument("--cpus", type=int, default=2, help="default: 2")
    parser.add_argument("command", nargs="*", metavar="-- COMMAND", help="run as root, in the present folder")
    args = parser.parse_args()
    versions = [args.kernel] if args.kernel else ["6.12"] if args.command else list(FLAVOURS)
    if problem := missing_requirement():
        sys.exit(problem)
    try:
        if args.command:
            return boot(prepare(versions[0]), args.command, cpus=args.cpus)
        return max(run_tests(version) for version in versions)
    except LabError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    sys.exit(main())
