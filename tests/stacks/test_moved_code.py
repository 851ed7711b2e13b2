"""Names and callers for generated code, deleted libraries, stripped Go and musl."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.running import attach, function, record
from tests.stacks.python.interpreters import with_torch
from tests.support import NOBODY, as_user, dump, hrrd, report, require, require_program, wait_for

pytestmark = [
    pytest.mark.usefixtures("may_count_kernel"),
    pytest.mark.skipif(os.uname().machine != "x86_64", reason="the test programs have x86-64 code"),
]

LIBRARY = "void exported(long count) { for (volatile long left = count; left; left--); }"
COMPILED = """\
import torch
@torch.compile
def fused(x):
    return (x * x + 1).sum()
x = torch.rand(2_000_000)
fused(x)
print("ready", flush=True)
while True:
    fused(x)
"""
GO = """\
package main
import "time"
//go:noinline
func hot(sum int) int { for n := 0; n < 1000000; n++ { sum += n ^ sum }; return sum }
//go:noinline
func middle() (sum int) { for start := time.Now(); time.Since(start) < time.Second; { sum = hot(sum) }; return }
func main() { println(middle()) }
"""
MUSL = """\
#include <pthread.h>
#include <stdlib.h>
#include <time.h>
static int compare(const void *a, const void *b) { return *(int *)a - *(int *)b; }
__attribute__((noinline)) static void sort(void) {
    int numbers[500];
    for (clock_t end = clock() + CLOCKS_PER_SEC / 2; clock() < end;) {
        for (int n = 0; n < 500; n++) numbers[n] = rand();
        qsort(numbers, 500, sizeof *numbers, compare);
    }
}
static void *worker(void *unused) { sort(); return unused; }
int main(void) { pthread_t thread; sort(); pthread_create(&thread, 0, worker, 0); return pthread_join(thread, 0); }
"""
RECURSION = """\
#include <time.h>
__attribute__((noinline)) static void down(int depth) { if (depth) down(depth - 1); else while (clock() < 300000); }
int main(void) { down(1500); }
"""


def compiled(path, source, *flags, compiler="cc"):
    command = [require_program(compiler), "-fno-optimize-sibling-calls", *flags, "-x", "c", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


@pytest.fixture(scope="session")
def mover(session_path):
    return compiled(
        session_path / "moved_code", Path(__file__).with_name("moved_code.c").read_text(), "-no-pie", "-ldl"
    )


def share(process, name, column="self_samples"):
    return function(process, name)[column] / process["samples"]


@pytest.mark.parametrize(
    "way", ["memfd", "late", *(pytest.param(w, marks=pytest.mark.slow) for w in ("reused", "rewritten"))]
)
def test_generated_code_has_the_name_that_it_had_then(tmp_path, mover, way):
    [process], _ = record(tmp_path, "--", mover, way)
    Path(f"/tmp/perf-{process['pid']}.map").unlink()
    first, second = share(process, "first"), share(process, "second")
    assert first + second > 0.9 and (min(first, second) > 0.25 if way.startswith("re") else second == 0)


@pytest.mark.parametrize(
    ("way", "name", "uid"),
    [
        ("huge", "in_huge_page", None),
        *((way, "exported", uid) for way in ("deleted", "from_memory") for uid in (None, NOBODY)),
    ],
)
def test_code_that_has_left_its_file_keeps_its_names(shared_path, spawn, mover, way, name, uid):
    require(not uid or not os.path.exists("/proc/sys/kernel/yama"), "Yama hides a user's own processes")
    prefix, library = as_user(uid) if uid else (), compiled(shared_path / "library.so", LIBRARY, "-shared", "-O1")
    target = spawn(*prefix, mover, way, library, ready=True)
    assert attach(spawn, shared_path / "out", target.pid, "-d", 0.7, "-F", 499, prefix=prefix).wait() == 0
    [process] = report(shared_path / "out")["processes"]
    assert share(process, name) > 0.8 and share(process, "main", "total_samples") > 0.8


@pytest.mark.slow
def test_stripped_go_has_names_and_callers(tmp_path):
    (tmp_path / "main.go").write_text(GO)
    build = [require_program("go"), "build", "-ldflags=-s -w", "-o", "bare", "main.go"]
    subprocess.run(
        build, cwd=tmp_path, check=True, env=os.environ | {"GOCACHE": str(tmp_path / "cache"), "HOME": str(tmp_path)}
    )
    [process], _ = record(tmp_path, "--", tmp_path / "bare")
    assert share(process, "main.hot") > 0.7 and share(process, "main.middle", "total_samples") > 0.7


@pytest.mark.parametrize("flags", [(), ("-static",)])
def test_callers_are_found_through_musl(tmp_path, flags):
    [process], _ = record(tmp_path, "--", compiled(tmp_path / "musl", MUSL, "-O2", *flags, compiler="musl-gcc"))
    assert share(process, "main", "total_samples") + share(process, "worker", "total_samples") > 0.9
    assert (
        share(process, "worker", "total_samples") > 0.3
        and process["stack_ends"]["cut_short"] < 0.1 * process["samples"]
    )


def test_a_stack_of_more_frames_than_are_kept_says_that_it_is_cut(tmp_path):
    [process], _ = record(tmp_path, "--", compiled(tmp_path / "deep", RECURSION, "-O1"))
    assert process["stack_ends"]["cut_short"] > 0.8 * process["samples"]


def test_a_sleeper_with_frame_pointers_is_unwound_though_its_registers_are_unknown(tmp_path, spawn):
    source = "#include <unistd.h>\nvoid inner(int n) { char room[n]; read(0, room, 1); }\n"
    source += "void outer(void) { inner(100); }\nint main(void) { outer(); }"
    target = spawn(compiled(tmp_path / "sleeper", source, "-O0", "-w"))

    def callers():
        [thread] = dump("-p", target.pid, check=False)["processes"][0]["threads"]
        return thread["state"] == "sleeping" and [f["function"] for f in thread["frames"] if f["module"] == "sleeper"]

    assert wait_for(callers, "its sleep")[:3] == ["inner", "outer", "main"]


@pytest.mark.slow
def test_a_kernel_of_torch_compile_is_named_and_charged_to_the_users_function(spawn, tmp_path):
    require_program("g++")
    (script := tmp_path / "compiled.py").write_text(COMPILED)
    settings = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    target = spawn(with_torch(), script, ready=True, env=os.environ | settings | {"OMP_NUM_THREADS": "1"})
    hrrd("record", "-o", tmp_path / "out", "-p", target.pid, "-d", 3)
    [process] = report(tmp_path / "out", "--pid", target.pid)["processes"]
    assert process["functions"][0]["name"].startswith("kernel")
    assert (process["own_lines"][0]["function"], process["own_lines"][0]["file"]) == ("fused", str(script))
