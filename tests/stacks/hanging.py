"""A torchrun job that hangs, and what a dump must say of it. For tests and benchmarks."""

import os
import subprocess

from tests.programs import SOURCE

HANG = SOURCE.with_name("hang.py")


def main_thread(found, pid):
    threads = (thread for process in found["processes"] for thread in process["threads"])
    return next((thread for thread in threads if thread["tid"] == pid), {"frames": []})


def start_hanging(spawn, script, ranks, interpreter):
    """Gives torchrun, and each rank's pid and the time at which it began to hang."""
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", ranks, "--standalone", "--local-addr", "127.0.0.1"]
    launcher = spawn(
        interpreter,
        *launch,
        script,
        200,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    rows = sorted(tuple(map(int, launcher.stdout.readline().split())) for _ in range(ranks))
    return launcher, [row[1:] for row in rows]


def hang_is_told(found, ranks):
    """Whether the last rank comes first, and each has its line and a "since" within a second."""
    source = HANG.read_text().splitlines()
    threads = [main_thread(found, pid) for pid, _ in ranks]
    lines = [next((source[f["line"] - 1] for f in t["frames"] if f["module"].endswith("hang.py")), "") for t in threads]
    return (
        [line.partition("# ")[2] for line in lines] == ["the waiting line"] * (len(ranks) - 1) + ["the stuck line"]
        and (found["groups"][0]["kind"], found["groups"][0]["tids"]) == ("odd", [ranks[-1][0]])
        and all(abs((t["since_ns"] or 0) - start_ns) < 10**9 for t, (_, start_ns) in zip(threads, ranks, strict=True))
    )
