"""Builds the programs that are watched."""

import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
FLAGS = ["-O0", "-fno-omit-frame-pointer", "-pthread", "-Wall", "-Werror"]
SHARED = ["-L.", "-ltarget", "-Wl,-rpath,$ORIGIN"]
RECIPES = {
    "libtarget.so": ["-shared", "-fPIC", HERE / "library.c"],
    "pie": ["-fPIE", "-pie", HERE / "target.c", *SHARED],
    "fixed": ["-fno-PIE", "-no-pie", HERE / "target.c", *SHARED],
    "static": ["-static", HERE / "target.c", HERE / "library.c"],
    "names": [HERE / "names.cc"],
}


def build(folder, name):
    path = Path(folder) / name
    if not path.exists():
        if SHARED[1] in RECIPES[name]:
            build(folder, "libtarget.so")
        compiler = os.environ.get("CXX", "c++") if name == "names" else os.environ.get("CC", "cc")
        subprocess.run([compiler, *FLAGS, *RECIPES[name], "-o", name], check=True, cwd=folder)
        path.chmod(0o755)
    return path
