"""Recordings on an arm64 kernel with an emulated PMU, made in one boot and read on this machine."""

import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from hrrd.archive import open_archive
from tests import programs
from tests.lab.arm64.machine import boot
from tests.lab.arm64.supplies import missing_requirement, prepare
from tests.lab.suites import GUEST_TIMEOUT_S
from tests.lab.test_lab import require_lab
from tests.running import function, overflows
from tests.support import report, require_program

pytestmark = [pytest.mark.lab, pytest.mark.timeout(900)]

SECOND = 99  # in samples, which is how the rival program measures time
PHASE = 5 * SECOND
FOUR_CYCLES = ("cycles", "armv8_pmuv3/cpu_cycles/", "r11", "armv8_pmuv3/event=0x11/")
SCENARIOS = {
    "python": "-- python3 busy.py",
    "alone": f"-- ./rival {SECOND}",
    "pinned_rival": f"-- ./rival {PHASE} 7 pinned",
    "ordinary_rival": f"-- ./rival {PHASE} 12",
    "four_events": f"-e task-clock,{','.join(FOUR_CYCLES)} -- ./rival {PHASE // 2}",
}
BUSY = """\
import os
def compute():
    for _ in range(4_000_000): _ * _
os.nice(19)
compute()
"""


class Recording(NamedTuple):
    archive: Path
    process: dict


def scenarios(*names):
    return pytest.mark.parametrize("recording", names, indirect=True)


@pytest.fixture(scope="module")
def recordings(request, tmp_path_factory):
    """A folder with the archive, the output and the exit code of each scenario that a selected test needs."""
    require_lab(missing_requirement())
    folder = tmp_path_factory.mktemp("arm64")
    source = Path(__file__).parent / "arm64/rival.c"
    compiler = require_program("aarch64-linux-gnu-gcc")
    subprocess.run([compiler, *programs.FLAGS, "-static", source, "-o", folder / "rival"], check=True)
    (folder / "busy.py").write_text(BUSY)
    selected = [item for item in request.session.items if item.path == request.path]
    script = "\n".join(
        f"python3 -m hrrd record -o {name} {SCENARIOS[name]} >{name}.log 2>&1; echo $? >{name}.code"
        for name in dict.fromkeys(item.callspec.params["recording"] for item in selected)
    )
    # With one CPU and programs that lower their own priority, a busy host slows them rather than hrrd.
    options = {"cpus": 1, "folder": folder, "timeout_s": GUEST_TIMEOUT_S, "stdin": subprocess.DEVNULL}
    assert boot(prepare(), ["sh", "-c", script], **options) == 0
    return folder


@pytest.fixture
def recording(request, recordings):
    archive = recordings / request.param
    log = archive.with_suffix(".log").read_text()
    assert int(archive.with_suffix(".code").read_text()) == 0 and "Traceback" not in log, log
    [process] = report(archive)["processes"]
    return Recording(archive, process)


def crowded_out(process):
    """The samples that found a ring full, as happens on a busy host."""
    return sum(gap["lost"] for gap in overflows(process))


def failed_sources(process):
    return {source["source"]: source["reason"] for source in process["sources"]}


def is_plausible(process, name):
    """QEMU counts one cycle in each nanosecond, but misses part of each context switch."""
    return 0.75 < process["counters"].get(name, 0) / process["counters"]["task-clock"] < 1.2


def is_plausible_or_marked(process, name):
    return is_plausible(process, name) or 0 < process["multiplexed_counters"].get(name, 1) < 1


@scenarios("python")
def test_a_python_function_is_shown_with_its_line(recording):
    process = recording.process
    compute = next(found for found in process["python_functions"] if found["name"].startswith("compute"))
    is_behind = "too slow" in failed_sources(process).get("unwinding", "")  # on a busy host
    unwound = sum(process["python_stacks"].values()) if is_behind else process["samples"]
    assert compute["self_samples"] > 0.5 * unwound
    hottest = max(compute["lines"], key=lambda line: line["self_samples"])
    assert (Path(hottest["file"]).name, hottest["line"]) == ("busy.py", 3)


@scenarios("alone")
def test_cycles_are_counted_by_default(recording):
    assert is_plausible(recording.process, "cycles"), recording.process["counters"]
    assert recording.process["multiplexed_counters"] == {}


@scenarios("alone")
def test_samples_carry_cycles(recording):
    with open_archive(recording.archive) as archive:
        [process] = archive.processes()
        rises = process.samples().counters
    assert (rises["cycles"] > 0).mean() > 0.9
    assert rises["cycles"].sum() == pytest.approx(rises["task-clock"].sum(), rel=0.25)


@scenarios("pinned_rival", "ordinary_rival")
def test_sampling_goes_on_when_the_counters_are_taken(recording):
    """hrrd may take about a second to notice."""
    process = recording.process
    before, after = (function(process, name)["total_samples"] for name in ("before", "after"))
    assert before + crowded_out(process) > 0.85 * PHASE
    assert after + crowded_out(process) > 0.85 * (PHASE - SECOND), f"before() has {before}"


@scenarios("pinned_rival", "ordinary_rival")
def test_the_report_says_that_the_counters_were_taken(recording):
    assert failed_sources(recording.process).get("hardware counters")


@scenarios("ordinary_rival")
def test_a_shared_counter_is_scaled_or_marked(recording):
    assert is_plausible_or_marked(recording.process, "cycles"), recording.process["counters"]


@scenarios("four_events")
def test_hrrd_does_not_compete_with_itself(recording):
    assert recording.process["samples"] + crowded_out(recording.process) > 0.85 * PHASE


@scenarios("four_events")
def test_generic_and_named_events_agree_or_are_marked(recording):
    process = recording.process
    assert [name for name in FOUR_CYCLES if not is_plausible_or_marked(process, name)] == [], process["counters"]
