"""C programs with known behaviour. `python -m tests.programs DIR` builds them ahead, for slow guests."""

import os
import subprocess
from pathlib import Path

SOURCE = Path(__file__).parent / "workload.c"
FLAGS = ["-O1", "-fno-omit-frame-pointer", "-fno-optimize-sibling-calls", "-pthread", "-Wall", "-Werror"]


def build(folder, *flags, name="workload", source=SOURCE):
    path = Path(folder) / name
    subprocess.run([os.environ.get("CC", "cc"), *FLAGS, source, "-o", path, *flags], check=True)
    path.chmod(0o755)
    return path


def build_cudart(folder):
    source = SOURCE.parent.parent / "zoo/programs/cudart.c"
    return build(folder, "-shared", "-fPIC", "-fno-inline", name="libcudart.so", source=source)


def build_for_guests(folder):
    build_cudart(folder)
    build(folder)
    build(folder, "-O2", "-fomit-frame-pointer", name="train", source=SOURCE.with_name("train.c"))
