"""One refusal, many causes: each gets its own explanation."""

import json
import os
import subprocess

import pytest

from tests.support import NOBODY, as_user, hrrd, require, without_locked_memory


def doctor(*prefix):
    return {row["source"]: row for row in json.loads(hrrd("doctor", "--json", prefix=prefix).stdout)["sources"]}


def test_with_every_right_the_sources_work(privileged):
    require(os.geteuid() == 0, "needs root")
    sources = doctor()
    assert {sources[name]["state"] for name in ("perf", "rings", "other users' names")} == {"working"}
    assert all(bool(row["reason"]) == (row["state"] != "working") for row in sources.values())


def test_a_missing_capability(may_count_kernel):
    sources = doctor(*as_user(NOBODY))
    assert sources["perf"]["state"] == "degraded" and "grant CAP_PERFMON" in sources["perf"]["reason"]
    sources = doctor(*as_user(NOBODY, "perfmon"))
    assert sources["perf"]["state"] == "working" and "CAP_SYS_PTRACE" in sources["other users' names"]["reason"]


def test_seccomp(sandbox):
    perf = doctor(sandbox)["perf"]
    assert perf["state"] == "off" and "seccomp" in perf["reason"]


def test_a_user_namespace(may_count_kernel):
    prefix = [*as_user(NOBODY), "unshare", "--user", "--map-root-user"]
    require(subprocess.run([*prefix, "true"]).returncode == 0, "user namespaces are not allowed")
    assert "user namespace" in doctor(*prefix)["perf"]["reason"]


@pytest.mark.slow
def test_a_shifted_clock(may_count_kernel, tmp_path, serve, named):
    prefix = ["unshare", "--time", "--monotonic", "1000"]
    require(subprocess.run([*prefix, "true"], capture_output=True).returncode == 0, "cannot make a time namespace")
    perf = doctor(*prefix)["perf"]
    assert perf["state"] == "off" and "time namespace" in perf["reason"]
    done = hrrd("record", "-o", tmp_path / "out", "--", "true", prefix=prefix, check=False)
    assert done.returncode and "time namespace" in done.stderr
    target = named("forever", 3000)
    daemon = serve("--comm", named.name, prefix=prefix)
    daemon.wait_for_cpu(target.pid, 0.1)
    assert "time namespace" in daemon.log


def test_the_locked_memory_limit(may_count_kernel):
    rings = doctor(*without_locked_memory())["rings"]
    assert rings["state"] == "degraded" and "ulimit -l" in rings["reason"]


@pytest.mark.guest_only
def test_no_pmu_and_an_old_kernel():
    sources = doctor()
    assert sources["hardware counters"]["state"] == "off" and "no PMU" in sources["hardware counters"]["reason"]
    assert ("Linux 6.12" in sources["counters in samples"]["reason"]) == os.uname().release.startswith("6.1.")
