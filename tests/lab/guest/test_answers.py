"""What the real drivers do that a kind stand-in would not, and `doctor --gpu-test`."""

import json
import os
import socket

import pytest
from pytest import approx

from hrrd.gpu.drivers import power
from tests.lab.guest.cards import FIRST, SECOND, THIRD, engines, series, shares
from tests.support import NOBODY, as_user, hrrd, wait_for

pytestmark = pytest.mark.one_kernel
SECOND_NS = 10**9
# The out-of-tree driver names the process that opened a client, so this one opens the node itself.
OPENER = 'exec 5> "$0"; echo "$1 100 600000" >&5; echo; read _'


def test_the_out_of_tree_i915_in_sriov_mode_with_two_tiles(bind, perfmon, spawn):
    card = bind(FIRST, "i915", prelim=1, gts=2, functions=1)
    opener = spawn("sh", "-c", OPENER, card.node(), "ccs1")
    opener.stdout.readline()
    devices, sources = engines(perfmon)
    assert shares(devices[FIRST]["engines"]) == approx({"bcs0": 0, "bcs1": 0, "ccs0": 0, "ccs1": 1}, abs=0.01)
    compute = [group for group in devices[FIRST]["groups"] if group["type"].endswith("COMPUTE_ALL")]
    assert shares(compute, "subdevice") == approx({None: 1, 0: 0, 1: 1}, abs=0.01)
    [client] = devices[FIRST]["clients"]
    assert (client["pid"], shares(client["engines"])) == (opener.pid, approx({"copy": 0, "compute": 0.5}, abs=0.05))
    assert sources[f"gpu:{FIRST}:processes"]["state"] == "working"


def test_memory_comes_through_the_render_node_for_those_who_may_open_it(bind, perfmon):
    cards = [bind(SECOND, "i915"), bind(THIRD, "xe")]
    _, sources = engines(perfmon, 0.1)
    assert sources[f"gpu:{THIRD}:memory"]["state"] == "absent" and "group" in sources[f"gpu:{THIRD}:memory"]["reason"]
    for card in cards:
        os.chmod(card.node(), 0o666)
    for device in engines(perfmon, 0.1)[0].values():
        assert [series(device, f"gpu_memory_{name}")["value"] for name in ("total", "used")] == [12 << 30, 1 << 30]
    names = {entry["name"] for entry in engines(as_user(NOBODY), 0.1)[0][SECOND]["series"]}
    assert names & {"gpu_memory_total", "gpu_memory_used"} == {"gpu_memory_total"}, "i915 hides the use"


def gather(monitor, readings, pid, name, **labels):
    for reading in monitor.take().by_pid.get(pid, ()):
        if reading.series.name == name and labels.items() <= dict(reading.series.labels).items():
            readings.append(reading)
    return readings


def test_lumps_from_the_kernel_are_all_counted(bind, worker, start_monitor):
    busy = worker(bind(THIRD, "xe", lump_ms=2000, pmu=0)).submit("ccs0", 100)
    monitor, readings = start_monitor(), []
    monitor.watch(busy.pid)
    wait_for(lambda: len(gather(monitor, readings, busy.pid, "gpu_process_busy", engine_class="compute")) > 3, "lumps")
    assert sum(r.value for r in readings) / sum(r.span_ns for r in readings) == approx(1, abs=0.15)


def test_a_stall_goes_on_being_recorded_while_xes_events_are_closed(bind, worker, start_monitor, monkeypatch):
    card = bind(THIRD, "xe")
    unwatched, readings = worker(card).submit("ccs0", 100), []
    monitor = start_monitor()
    monitor.watch(os.getpid(), full_rate=True)

    def latest():
        return gather(monitor, readings, os.getpid(), "gpu_engine_busy", engine="ccs0")[-1:]

    wait_for(latest, "a reading")
    monkeypatch.setattr(power, "LINGER_NS", SECOND_NS)
    unwatched.submit("ccs0", 0)
    wait_for(lambda: card.counts()["events"] == 0, "the events to be closed")
    start_ns = latest()[0].time_ns
    wait_for(lambda: latest()[0].time_ns > start_ns + 4 * SECOND_NS, "readings of the rest")
    resting = [reading for reading in readings if reading.time_ns > start_ns]
    assert {reading.value for reading in resting} == {0}
    assert sum(reading.span_ns for reading in resting) > 0.8 * (resting[-1].time_ns - start_ns)
    monkeypatch.undo()
    unwatched.submit("ccs0", 100)
    wait_for(lambda: latest()[0].value, "the work to be seen again")


def test_the_gpu_test_confirms_the_lab_driver(bind, tmp_path):
    bind(THIRD, "xe")
    load = f"exec 5> {bind(FIRST, 'i915').node()}; while echo rcs0 100 400 >&5; do read -t 0.02 <> <(:); done"
    done = hrrd("doctor", "--gpu-test", "-o", tmp_path / "report", "--", "bash", "-c", load, check=False)
    print(done.stdout, done.stderr)
    report = json.loads(text := (tmp_path / "report").read_text())
    results = {check["check"]: check["result"] for check in report["checks"]}
    # So that the emulator's delays leave no gaps, the load queues 400 ms of work, and that counts as lag.
    assert results.pop("lag") and 0 <= report["lag_ns"] < SECOND_NS
    tool = [f"intel_gpu_top, {phase}" for phase in ("busy", "idle")]
    assert results == dict.fromkeys(["coverage", "busy", "idle", "process", *tool], "passed")
    assert (report["gpu"]["pci_bdf"], report["engine"]) == (FIRST, "rcs0")
    assert {"engine events", "fdinfo"} <= report["call_costs"].keys()
    assert f'"{socket.gethostname()}"' not in text and "bash" not in text
