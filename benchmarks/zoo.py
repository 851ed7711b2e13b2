"""Runs the zoo, and prints how often `hrrd explain` is right. Run it as root, on an otherwise idle machine."""

import argparse
import os
import re
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from tests.support import IN_GUEST, explain, hrrd
from tests.zoo.cases import CASES
from tests.zoo.running import Run


def record(case, way, args, out):
    with tempfile.TemporaryDirectory(prefix="zoo-") as folder:
        with Run(case, Path(folder), args.torch) as run:
            if args.loaded:
                run.load_the_host()
            run.under_serve() if way == "serve" else run.under_record()
        hrrd("archive", "pack", run.out, "-o", out)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the cases whose names match")
    parser.add_argument("--ways", nargs="+", choices=("record", "serve"), default=["record", "serve"])
    parser.add_argument("--loaded", action="store_true", help="only the healthy cases, beside a busy loop on each CPU")
    parser.add_argument("--torch", default=sys.executable, metavar="PYTHON", help="an interpreter that has PyTorch")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the recordings there, and use those that are")
    args = parser.parse_args()
    os.environ["HRRD_NETLINK"] = "false"
    folder = args.keep or Path(tempfile.mkdtemp(prefix="zoo-"))
    folder.mkdir(exist_ok=True)
    verdicts = defaultdict(list)
    for case in CASES.values():
        if not re.search(args.pattern, case.name) or (case.gpu == "lab") != IN_GUEST or (args.loaded and case.kind):
            continue
        for way in args.ways:
            out = folder / f"{case.name}.{way}{'.loaded' * args.loaded}.hrrd"
            if not out.exists():
                record(case, way, args, out)
            findings = explain(out)["findings"]
            verdicts[case.kind or f"no fault: {case.fault}"].append(case.is_told_by(findings, is_loaded=args.loaded))
            told = [(finding["kind"], finding["function"], finding["ranks"]) for finding in findings]
            print("right" if case.is_told_by(findings, is_loaded=args.loaded) else "WRONG", out.stem, told, flush=True)
    for name, runs in verdicts.items():
        print(f"{name:<28} {sum(runs)} of {len(runs)}")
    if not args.keep:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
