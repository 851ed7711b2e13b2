"""From the drivers' files and libraries, through the monitor and the archive, to the answer of `--gpu-idle`."""

import json
import random
import sys

import pytest
from pytest import approx

from hrrd.gpu_series import ENGINE_BUSY, PROCESS_BUSY, PROCESS_MEMORY
from hrrd.records import Batch, Reading, StackSample, Thread
from tests.answers.jobs import write_rank
from tests.archive import synthetic
from tests.archive.helpers import command
from tests.archive.synthetic import SECOND, START_NS
from tests.gpu import amd
from tests.gpu.amd import FIRST, SECOND_GPU
from tests.gpu.nvml import GPU, NOT_SUPPORTED, OTHER_GPU, require_no_real_driver
from tests.gpu.simulation import MS, Training, gpu_idle, share
from tests.gpu.trees import fdinfo, write
from tests.support import hrrd

TOO_SHORT = "too short to tell"


def blamed(gpu):
    if gpu["cause"]:
        return gpu["cause"]["name"]
    return TOO_SHORT if TOO_SHORT in " ".join(gpu["verdict"]) else gpu["verdict"]


def train_on_nvidia(nvidia, simulate, training, seconds=30, **options):
    nvidia.add_process(5)
    training.run_on(nvidia, 5, seconds)
    archive = simulate(5, **options).run(seconds).write_archive(training.function_at)
    [gpu] = gpu_idle(archive)["gpus"]
    assert gpu["cause"] or "_pass" not in command("report", archive, "--gpu-idle").out
    return gpu


@pytest.mark.parametrize(
    ("period_ms", "step_ms", "stall_ms", "answer"),
    [
        (20, 930, 150, "load_batch"),
        (167, 930, 150, TOO_SHORT),
        (167, 130, 40, TOO_SHORT),
        (167, 1500, 400, "load_batch"),
        (167, 3100, 700, "load_batch"),
        (1000, 930, 150, TOO_SHORT),
        (1000, 3100, 700, TOO_SHORT),
        (1000, 7300, 2500, "load_batch"),
    ],
)
def test_a_lagging_nvml_gives_the_right_function_or_none(nvidia, simulate, period_ms, step_ms, stall_ms, answer):
    nvidia.set(period_ms=period_ms, decoder_percent=100)
    gpu = train_on_nvidia(nvidia, simulate, Training(step_ms, stall_ms))
    assert (blamed(gpu), gpu["resolution_ns"]) == (answer, period_ms * MS)
    assert gpu["idle_share"] == approx(stall_ms / step_ms, abs=0.05)
    if answer == TOO_SHORT:
        assert "whatever --gpu-interval is" in gpu["verdict"][0]


def test_gpm_resolves_what_a_period_of_a_second_cannot(nvidia, simulate):
    nvidia.set(period_ms=1000, gpm=1, gpm_2=80, gpm_5=50)
    gpu = train_on_nvidia(nvidia, simulate, Training(3100, 700))
    assert (blamed(gpu), gpu["resolution_ns"]) == ("load_batch", 290 * MS)
    assert (gpu["sm_share"], gpu["tensor_share"]) == approx((0.8 * 24 / 31, 0.5 * 24 / 31), abs=0.02)


@pytest.mark.parametrize("seed", range(24))
def test_no_stall_and_period_give_the_wrong_function(nvidia, simulate, seed):
    draw = random.Random(seed)
    period_ms, has_ring = (167, 1000)[seed % 2], seed % 6 < 4
    stall_ms = round(period_ms * 2 ** draw.uniform(-2, 2.5))
    nvidia.set(period_ms=period_ms, nvmlDeviceGetSamples=0 if has_ring else NOT_SUPPORTED)
    training = Training(round(stall_ms * draw.uniform(1.3, 5)), stall_ms)
    gpu = train_on_nvidia(nvidia, simulate, training, 20 if period_ms == 167 else 45, interval_s=0.2)
    assert blamed(gpu) in ({"load_batch"} if has_ring and stall_ms > 3 * period_ms else {"load_batch", TOO_SHORT})


def test_short_work_after_a_long_stall_is_not_blamed_by_a_late_percentage(nvidia, simulate):
    nvidia.set(period_ms=1000, nvmlDeviceGetSamples=NOT_SUPPORTED)
    gpu = train_on_nvidia(nvidia, simulate, Training(1950, 1725), 45, interval_s=0.2)
    assert gpu["cause"] is None or blamed(gpu) == "load_batch"


def test_the_function_next_to_a_stall_does_not_outweigh_the_many_inside_it(nvidia, simulate):
    training = Training(1990, 420)
    nvidia.add_process(5)
    training.run_on(nvidia, 5, 40)

    def function_at(pid, elapsed_ns):
        ms = elapsed_ns % training.step_ns // MS
        return f"decode_{ms // 20}" if ms < 420 else "zero_grad" if ms < 470 else "step"

    [gpu] = gpu_idle(simulate(5).run(40).write_archive(function_at))["gpus"]
    assert blamed(gpu).startswith("decode")
    assert all(row["excess_ns"] <= 0 for row in gpu["functions"] if not row["name"].startswith("decode"))


def test_one_long_stall_is_not_taken_for_the_cause_of_many_short_ones(nvidia, simulate):
    training = Training(930, 150)
    nvidia.add_process(5)
    training.run_on(nvidia, 5, 27)
    run = simulate(5).run(30.5)
    [gpu] = gpu_idle(run.write_archive(lambda pid, ns: training.function_at(pid, ns) if ns < 27.9e9 else "save"))[
        "gpus"
    ]
    assert blamed(gpu) == TOO_SHORT and gpu["functions"][0]["name"] == "save"


def test_an_archive_of_the_first_release_is_not_trusted_more_finely_than_nvml_was(tmp_path):
    [gpu] = gpu_idle(write_rank(tmp_path, own=False, engine="sm"))["gpus"]
    assert (blamed(gpu), gpu["resolution_ns"], gpu["idle_share"]) == (TOO_SHORT, 2 * SECOND, 0.6)


TRAINING_SCRIPT = """\
import os, sys, time
def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(500))
def load_batch():
    end = time.monotonic() + 0.8
    while time.monotonic() < end:
        sum(range(500))
def append(name, *row):
    with open(f"{os.environ['NVML_STAND_IN']}/{name}", "a") as file:
        print(0, -1, os.getpid(), *row, file=file)
append("processes", os.getpid(), 2**30, 0)
for _ in range(9):
    load_batch()
    append("kernels", time.monotonic_ns(), time.monotonic_ns() + 700_000_000, 100)
    spin(0.7)
"""


@pytest.mark.slow
def test_a_real_recording_against_the_lagging_library(nvidia, tmp_path):
    require_no_real_driver()
    (tmp_path / "train.py").write_text(TRAINING_SCRIPT)
    hrrd("record", "-o", tmp_path / "out", "--", sys.executable, tmp_path / "train.py", env=nvidia.environment)
    [gpu] = gpu_idle(tmp_path / "out")["gpus"]
    assert (gpu["pci_bdf"], gpu["assignment"], blamed(gpu)) == (GPU, "known", "load_batch")
    assert "temperature" in command("report", tmp_path / "out", "--details").out


def test_a_job_in_a_container_is_not_given_its_neighbours_gpu(host, nvidia, simulate):
    host.enter_pid_namespace()
    nvidia.add_gpus(2)
    training = Training(1500, 500)
    nvidia.add_process(5, host_pid=7005, gpu=1)
    training.run_on(nvidia, 7005, 12, gpu=1)
    nvidia.add_process(0, host_pid=9000)
    nvidia.run_kernel(9000, percent=20)
    for driver in (550054, 580065):
        nvidia.set(driver=driver)
        run = simulate(5).run(12)
        job = gpu_idle(run.write_archive(training.function_at))
        assert [(gpu["pci_bdf"], blamed(gpu)) for gpu in job["gpus"]] == [(OTHER_GPU, "load_batch")]
        run.close()

    nvidia.set(driver=525060)
    archive = simulate(5).run(12).write_archive(training.function_at)
    job = gpu_idle(archive)
    assert [(gpu["assignment"], gpu["cause"]) for gpu in job["gpus"]] == [("unknown", None)] * 2
    assert job["straggler"] is None and "--gpu ADDRESS" in command("report", archive, "--gpu-idle").out
    assert blamed(gpu_idle(archive, "--gpu", OTHER_GPU)["gpus"][0]) == "load_batch"


def test_local_ranks_are_matched_to_gpus_only_if_the_job_fills_the_host(host, nvidia, simulate):
    host.enter_pid_namespace()
    nvidia.add_gpus(2)
    nvidia.set(driver=525060)
    for gpu, percent in enumerate((95, 50)):
        nvidia.run_kernel(7000, gpu=gpu, percent=percent)
    archive = simulate(5, 6).run(5).write_archive(lambda pid, ns: "step", ranks=True)
    assert "rank 1, if the guess of its GPU is right" in command("report", archive, "--gpu-idle").out
    host.add_card("0000:03:00.0", "amdgpu", {"device/gpu_busy_percent": 30})
    assert gpu_idle(simulate(5, 6).run(5).write_archive(lambda pid, ns: "step", ranks=True))["straggler"] is None


def test_each_mig_instance_is_judged_by_itself(nvidia, simulate):
    nvidia.set(instances_0=2, gpm=1, gpm_2=70)
    training = Training(2500, 1000)
    for pid in (5, 6):
        nvidia.add_process(pid, instance=pid - 4)
    nvidia.run_kernel(5, instance=1)
    training.run_on(nvidia, 6, 20, instance=2)
    job = gpu_idle(simulate(5, 6).run(20).write_archive(training.function_at, ranks=True))
    assert [(gpu["tile"], gpu["idle_share"]) for gpu in job["gpus"]] == [("1", 0), ("2", approx(0.4, abs=0.03))]
    assert (job["straggler"]["rank"], blamed(job["gpus"][1])) == ("1", "load_batch")


def test_a_rank_that_works_stands_out_from_one_that_spins(nvidia, simulate):
    nvidia.add_gpus(2)
    nvidia.set(gpm=1, sm_percent_0=35, sm_percent_1=90)
    for gpu, pid in enumerate((5, 6)):
        nvidia.add_process(pid, gpu=gpu)
        nvidia.run_kernel(pid, gpu=gpu)
    archive = simulate(5, 6).run(6).write_archive(lambda pid, ns: "step", ranks=True)
    assert (
        "The straggler is rank 1: 90% of its SMs were active, against 35%"
        in command("report", archive, "--gpu-idle").out
    )


@pytest.mark.parametrize("on_the_other", [0, 12 << 10, 3 << 30])
@pytest.mark.parametrize("in_container", [False, True])
def test_two_rocm_ranks_with_memory_on_both_gpus(host, simulate, on_the_other, in_container):
    trainings = {5: Training(2000, 40), 6: Training(2000, 1000)}
    devices = {5: amd.add_card(host, FIRST, {}), 6: amd.add_card(host, SECOND_GPU, {})}
    amd.add_rocm_process(host, 5, {FIRST: 8 << 30, SECOND_GPU: on_the_other})
    amd.add_rocm_process(host, 6, {FIRST: on_the_other, SECOND_GPU: 8 << 30})
    if in_container:
        host.enter_pid_namespace()

    def hardware(elapsed_ns):
        for pid, device in devices.items():
            counts = {"gfx_activity_acc": 1 + trainings[pid].busy_ns(elapsed_ns) * 100 // MS}
            write(device / "gpu_metrics", amd.instinct_metrics(5, system_clock_counter=elapsed_ns, **counts))

    run = simulate(5, 6, hardware=hardware).run(12)
    job = gpu_idle(run.write_archive(lambda pid, ns: trainings[pid].function_at(pid, ns) + f"_{pid}", ranks=True))
    assert [(gpu["pci_bdf"], gpu["pids"]) for gpu in job["gpus"]] == [(FIRST, [5]), (SECOND_GPU, [6])]
    assert [gpu["idle_share"] for gpu in job["gpus"]] == approx([0.02, 0.5], abs=0.01)
    assert (job["straggler"]["rank"], blamed(job["gpus"][1])) == ("1", "load_batch_6")


def test_a_rank_is_not_given_another_jobs_gpu_for_the_context_that_it_left_there(host, simulate):
    addresses = (FIRST, SECOND_GPU, "0000:c3:00.0")
    for address, percent in zip(addresses, (5, 90, 90), strict=True):
        amd.add_card(host, address, {"gpu_busy_percent": percent})
    for pid, own in ((5, addresses[1]), (6, addresses[2])):
        amd.add_rocm_process(host, pid, {FIRST: 1 << 30, own: 3 << 30})
    job = gpu_idle(simulate(5, 6).run(3).write_archive(lambda pid, ns: "step", ranks=True))
    assert [gpu["pci_bdf"] for gpu in job["gpus"]] == list(addresses[1:])


@pytest.mark.parametrize("is_rocm", [True, False])
def test_a_stall_of_40_s_on_a_radeon_is_40_s(host, simulate, is_rocm):
    files = {"power/control": "auto", "power/runtime_status": "active", "power/autosuspend_delay_ms": 5000}
    device = amd.add_card(host, FIRST, files)
    amd.add_rocm_process(host, 5, {FIRST: 1 << 30})
    if not is_rocm:
        host.enter_pid_namespace()

    def is_stalled(elapsed_ns):
        return 5 * SECOND < elapsed_ns <= 45 * SECOND

    run = simulate(5, hardware=lambda ns: write(device / "gpu_busy_percent", 0 if is_stalled(ns) else 99)).run(55)
    [gpu] = gpu_idle(run.write_archive(lambda pid, ns: "save" if is_stalled(ns) else "step"))["gpus"]
    assert (gpu["longest_stall_ns"], gpu["stalls"], blamed(gpu)) == (40 * SECOND, 1, "save")
    assert gpu["idle_share"] == approx(0.73, abs=0.01)


@pytest.mark.parametrize(("period_ms", "answer"), [(20, "load_batch"), (1000, TOO_SHORT)])
def test_a_percentage_is_trusted_only_as_far_as_it_shows_itself_quick(host, simulate, period_ms, answer):
    training, device = Training(3130, 1270), amd.add_card(host, FIRST, {})
    amd.add_rocm_process(host, 5, {FIRST: 1 << 30})

    def hardware(elapsed_ns):
        end_ns = elapsed_ns // (period_ms * MS) * period_ms * MS
        busy_ns = training.busy_ns(end_ns) - training.busy_ns(end_ns - period_ms * MS)
        write(device / "gpu_busy_percent", busy_ns * 100 // (period_ms * MS))

    [gpu] = gpu_idle(simulate(5, hardware=hardware).run(30).write_archive(training.function_at))["gpus"]
    assert blamed(gpu) == answer


def lumps(host, busy_ns, driver="xe", capacity=1):
    """A client whose count is brought up to date only when `busy_ns` says that its context was switched out."""
    host.add_card("0000:03:00.0", driver)

    def hardware(elapsed_ns):
        keys = {"cycles_ccs": busy_ns(elapsed_ns) // 50, "total_cycles_ccs": elapsed_ns // 50}
        keys = keys if driver == "xe" else {"engine_compute": f"{busy_ns(elapsed_ns)} ns"}
        keys |= {f"engine_capacity_{'ccs' if driver == 'xe' else 'compute'}": capacity}
        host.set_fd(5, 3, fdinfo("0000:03:00.0", 1, driver, **keys))

    return hardware


@pytest.mark.parametrize("lump_ms", [20, 130, 500, 2000, 2070, 7000])
@pytest.mark.parametrize(("driver", "capacity"), [("xe", 1), ("i915", 1), ("xe", 4)])
def test_an_always_busy_client_reads_100_percent_whatever_its_lumps(host, simulate, lump_ms, driver, capacity):
    hardware = lumps(host, lambda ns: (ns + 700 * MS) // (lump_ms * MS) * lump_ms * MS, driver, capacity)
    run = simulate(5, hardware=hardware).run(30.9)
    archive = run.write_archive(lambda pid, ns: "step")
    [gpu] = gpu_idle(archive)["gpus"]
    looks_like_several_engines = (lump_ms, capacity) == (130, 4)
    assert gpu["cause"] is None and (gpu["idle_share"] < 0.03 or looks_like_several_engines)
    [process] = json.loads(command("report", archive, "--json").out)["processes"]
    [busy] = [row for row in process["gpu"] if row["name"] == "gpu_process_busy"]
    assert busy["share"] * capacity == approx(1, abs=0.03)
    assert busy["total"] >= 30.8 * SECOND - lump_ms * MS - 100 * MS
    assert run.gpu.clients[0].engines["compute"].usage.share_since() == approx(1, abs=0.03)


def test_the_first_lump_of_a_new_client_is_placed_as_finely_as_the_others(host, simulate):
    run = simulate(5, hardware=lumps(host, lambda ns: max(ns - 200 * MS, 0) // (2 * SECOND) * 2 * SECOND)).run(12)
    assert share(run.of(5, "gpu_process_busy")) == approx(1, abs=0.01)


def test_time_in_runtime_suspend_is_idle(host, simulate):
    device = amd.add_card(host, FIRST, {"power/control": "auto", "gpu_busy_percent": 100})

    def hardware(elapsed_ns):
        write(device / "power/runtime_status", "suspended" if 5 * SECOND < elapsed_ns <= 25 * SECOND else "active")

    run = simulate(5, hardware=hardware).run(30)
    [gpu] = gpu_idle(run.write_archive(lambda pid, ns: "save" if 5e9 < ns <= 25e9 else "step"))["gpus"]
    assert (gpu["longest_stall_ns"], blamed(gpu)) == (approx(20 * SECOND, abs=SECOND), "save")


def test_a_gpu_whose_processes_nvml_will_not_list_is_still_explained(nvidia, simulate):
    nvidia.set(nvmlDeviceGetComputeRunningProcesses_v3=NOT_SUPPORTED)
    training = Training(1500, 500)
    training.run_on(nvidia, 5, 12)
    run = simulate(5).run(12)
    assert "Only device-wide" in run.problems()[f"gpu:{GPU}:processes"][1]
    [gpu] = gpu_idle(run.write_archive(training.function_at))["gpus"]
    assert (gpu["assignment"], blamed(gpu)) == ("guessed", "load_batch")


@pytest.mark.parametrize("lump_ms", [1, 2000])
def test_a_clients_stall_of_40_s_is_40_s(host, simulate, lump_ms):
    def busy_ns(elapsed_ns):
        return (min(elapsed_ns, 6 * SECOND) + max(elapsed_ns - 46 * SECOND, 0)) // (lump_ms * MS) * lump_ms * MS

    run = simulate(5, hardware=lumps(host, busy_ns)).run(55)
    [gpu] = gpu_idle(run.write_archive(lambda pid, ns: "save" if 6e9 < ns <= 46e9 else "step"))["gpus"]
    assert (gpu["longest_stall_ns"], blamed(gpu)) == (approx(40 * SECOND, abs=200 * MS), "save")


def test_a_client_that_moves_smoothly_has_its_idle_time_at_once(host, simulate):
    run = simulate(5, hardware=lumps(host, lambda ns: min(ns, SECOND))).run(2)
    last = run.of(5, "gpu_process_busy")[-1]
    assert (last.time_ns, last.value, share(run.of(5, "gpu_process_busy"))) == (
        START_NS + 2 * SECOND,
        0,
        approx(9 / 19),
    )


def test_a_copy_engine_does_not_hide_a_clients_idle_time_unless_it_does_nothing_else(host, simulate):
    training = Training(2000, 1080)
    host.add_card("0000:03:00.0", "i915")

    def hardware(elapsed_ns):
        for pid in (5, 6):
            keys = {
                "engine_copy": f"{elapsed_ns} ns",
                "engine_compute": f"{training.busy_ns(elapsed_ns) * (pid == 5)} ns",
            }
            host.set_fd(pid, 3, fdinfo("0000:03:00.0", pid, **keys))

    job = gpu_idle(simulate(5, 6, hardware=hardware).run(12).write_archive(training.function_at, ranks=True))
    assert [gpu["idle_share"] for gpu in job["gpus"]] == approx([0.54, 0], abs=0.02)


@pytest.mark.parametrize("has_own_figures", [True, False])
def test_one_ranks_stall_is_not_hidden_by_the_rank_on_the_other_tile(tmp_path, has_own_figures):
    """Their own time comes in lumps of a second, and the driver does not say from which tile."""
    trainings, pci_bdf, stacks = [Training(3000, 0), Training(3000, 1000)], "0000:03:00.0", synthetic.Stacks()

    def readings(series, training, span_ns):
        times = range(span_ns, 12 * SECOND + 1, span_ns)
        busy = {ns: training.busy_ns(ns) - training.busy_ns(ns - span_ns) for ns in times}
        return [Reading(START_NS + ns, span_ns, series, value) for ns, value in busy.items()]

    tiles = [
        readings(ENGINE_BUSY.series(pci_bdf, engine=f"ccs{n}", tile=n), t, 100 * MS) for n, t in enumerate(trainings)
    ]
    for rank, training in enumerate(trainings):
        own = readings(PROCESS_BUSY.series(pci_bdf, engine_class="compute"), training, SECOND) * has_own_figures
        memory = Reading(START_NS + SECOND, SECOND, PROCESS_MEMORY.series(pci_bdf, region="local"), 1 << 30)
        thread, times = Thread(5 + rank, "train"), range(1, 12 * SECOND, 10 * MS)
        stack_at = {START_NS + ns: stacks(training.function_at(0, ns)) for ns in times}
        samples = [StackSample(ns, thread, stack, 10 * MS, (10 * MS, 0, 0)) for ns, stack in stack_at.items()]
        process = synthetic.process(5 + rank, labels={"rank": str(rank), "local_rank": str(rank)})
        synthetic.write(tmp_path, [Batch(samples, readings=[*tiles[0], *tiles[1], *own, memory])], process)
    job = gpu_idle(tmp_path)
    assert [gpu["idle_share"] for gpu in job["gpus"]] == approx([0, 1 / 3], abs=0.001)
    assert (job["straggler"]["rank"], blamed(job["gpus"][1])) == ("1", "load_batch")
    assert job["straggler"]["assignment"] == ("known" if has_own_figures else "guessed")
