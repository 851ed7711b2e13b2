"""`hrrd record` and `hrrd serve`, with CAP_PERFMON alone, from the driver to the archive and the scrape."""

import os
import signal
import subprocess
import tempfile
import urllib.request

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from pytest import approx

from hrrd.archive import open_archive
from tests.lab.guest.cards import INTEGRATED, THIRD
from tests.support import HRRD, NOBODY, OTHER_USER, report, require_program, wait_for

ADDRESS = "127.0.0.1:9713"


@pytest.fixture
def archive(cleanup):
    folder = cleanup.enter_context(tempfile.TemporaryDirectory(dir="/run"))
    os.chown(folder, NOBODY, NOBODY)
    return f"{folder}/archive"


def summary(process, name, **labels):
    [entry] = [e for e in process["gpu"] if e["name"] == name and labels.items() <= e["labels"].items()]
    return entry


def stored(archive, pid, name, **labels):
    with open_archive(archive) as opened:
        [process] = opened.processes(pid=pid)
        series = process.readings().items()
        [readings] = [r for s, r in series if s.name == name and labels.items() <= dict(s.labels).items()]
        return readings, process.notes()


def scrape():
    try:
        with urllib.request.urlopen(f"http://{ADDRESS}/metrics", timeout=30) as reply:
            return reply.read().decode()
    except OSError:
        return ""


def metric(text, name, **labels):
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return next((s.value for s in samples if s.name == name and labels.items() <= s.labels.items()), None)


def latest_second_is_at(archive, share):
    """Whether both the third card's compute engine and its client have had that share, as far as is archived."""
    if not os.path.isdir(archive):
        return False
    found = set()
    with open_archive(archive) as opened:
        for series, readings in (item for process in opened.processes() for item in process.readings().items()):
            labels, latest = dict(series.labels), readings.time_ns > readings.time_ns[-1] - 1.2e9
            is_compute = labels.get("engine") == "ccs0" or series.name == "gpu_process_busy"
            if labels.get("pci_bdf") == THIRD and is_compute and labels.get("engine_class", "compute") == "compute":
                steady = abs(readings.value[latest] / readings.span_ns[latest] - share) <= share / 40
                found |= {series.name} if steady.all() and readings.span_ns[latest].sum() > 1e9 else set()
    return found >= {"gpu_engine_busy", "gpu_process_busy"}


@pytest.mark.one_kernel
def test_record_keeps_the_used_gpu_at_full_rate_and_shows_its_stall(bind, worker, perfmon, archive, spawn):
    used = bind(THIRD, "xe")
    worker(bind(INTEGRATED, "i915"), OTHER_USER).submit("vcs0", 20)
    # Only shell built-ins write to the GPU, so there is one client and one holder.
    script = "while read percent; do echo ccs0 $percent 600000 >&2; done"
    with open(used.node(), "wb") as node:
        command = ["bash", "-c", f"exec 2>&{node.fileno()} {node.fileno()}>&-; {script}"]
        recorder = spawn(*perfmon, *HRRD, "record", "-o", archive, "--", *command, pass_fds=[node.fileno()])
    for percent in (80, 0, 80):
        recorder.stdin.write(f"{percent}\n")
        wait_for(lambda share=percent / 100: latest_second_is_at(archive, share), f"a second at {percent}%")
    recorder.communicate()
    assert recorder.returncode == 0
    [process] = [process for process in report(archive)["processes"] if process["comm"] == "bash"]

    assert summary(process, "gpu_engine_busy", pci_bdf=INTEGRATED, engine="vcs0")["share"] == approx(0.2, abs=0.01)
    assert summary(process, "gpu_process_memory", pci_bdf=THIRD)["peak"] == 48 << 20
    others, notes = stored(archive, process["pid"], "gpu_engine_busy", pci_bdf=INTEGRATED, engine="vcs0")
    assert np.median(others.span_ns) > 0.5e9
    assert [note.details["driver"] for note in notes if note.kind == "gpu"] == ["i915", "xe"]
    for name, labels in (("gpu_engine_busy", {"engine": "ccs0"}), ("gpu_process_busy", {"engine_class": "compute"})):
        readings, _ = stored(archive, process["pid"], name, pci_bdf=THIRD, **labels)
        assert np.median(readings.span_ns) < 0.5e9
        shares = readings.value / readings.span_ns
        working = np.flatnonzero(abs(shares - 0.8) < 0.02)
        between = slice(working[0], working[-1])
        assert readings.span_ns[between][shares[between] == 0].sum() > 1e9, shares


@pytest.mark.one_kernel
def test_serve_exports_and_archives_through_an_unbind(bind, worker, perfmon, archive, cleanup, tmp_path):
    card = bind(INTEGRATED, "i915")
    mine, theirs = worker(card).submit("rcs0", 30), worker(card, OTHER_USER).submit("rcs0", 15)
    command = [*perfmon, *HRRD, "serve", "-o", archive, "--listen", ADDRESS, f"--pid={mine.pid}", f"--pid={theirs.pid}"]
    log = tmp_path / "log"
    daemon = subprocess.Popen(command, stderr=cleanup.enter_context(log.open("w")))
    cleanup.callback(daemon.wait)
    cleanup.callback(daemon.kill)

    def scrape_when(condition, what):
        def attempt():
            assert daemon.poll() is None, log.read_text()
            return condition(text := scrape()) and text

        return wait_for(attempt, what, timeout=120)

    def observed(text):
        return metric(text, "hrrd_gpu_group_observed_seconds_total", group="ALL") or 0

    def own(text, pid=mine.pid):
        return metric(text, "hrrd_gpu_process_busy_seconds_total", pid=str(pid), comm="sh", engine_class="render")

    def engine(text):
        return metric(text, "hrrd_gpu_engine_busy_seconds_total", pci_bdf=INTEGRATED, engine="rcs0")

    def has_state(text, state, source=f"gpu:{INTEGRATED}"):
        return metric(text, "hrrd_source_state", source=source, state=state) == 1

    first = scrape_when(own, "the process's own series")
    second = scrape_when(lambda text: observed(text) > observed(first) + 4, "four seconds of readings")
    seconds = observed(second) - observed(first)
    assert (engine(second) - engine(first)) / seconds == approx(0.45, abs=0.01)
    assert (own(second) - own(first)) / seconds == approx(0.3, abs=0.01)
    assert own(second, theirs.pid) is None and has_state(second, "failed", "gpu:fdinfo")
    subprocess.run([require_program("promtool"), "check", "metrics"], input=second, text=True, check=True)

    card.unbind()
    scrape_when(lambda text: has_state(text, "failed") and "hrrd_gpu_" not in text, "the series to vanish")
    wait_for(lambda: "unbound" in log.read_text(), "the removal to be logged")
    worker(card.bind("i915")).submit("rcs0", 45)
    back = scrape_when(lambda text: has_state(text, "working") and observed(text) > 2, "the series to return")
    assert engine(back) <= 0.46 * observed(back)
    daemon.send_signal(signal.SIGTERM)
    assert daemon.wait(60) == 0

    processes = {process["pid"]: process for process in report(archive)["processes"]}
    assert summary(processes[mine.pid], "gpu_process_busy", engine_class="render")["share"] == approx(0.3, abs=0.01)
    assert not [entry for entry in processes[theirs.pid]["gpu"] if entry["name"].startswith("gpu_process_")]
    readings, notes = stored(archive, theirs.pid, "gpu_engine_busy", engine="rcs0")
    assert np.median(readings.value / readings.span_ns) == approx(0.45, abs=0.01)
    assert (readings.time_ns[1:] - readings.span_ns[1:] > readings.time_ns[:-1]).any(), "the unbound time is a hole"
    reasons = {note.details["reason"] for note in notes if note.kind == "source"}
    assert any("CAP_SYS_PTRACE" in reason for reason in reasons) and any("unbound" in reason for reason in reasons)
