"""What must hold for the pods' archives, whether a sidecar or the DaemonSet has written them."""

import signal

from tests.lab.guest.cards import FIRST
from tests.lab.kubernetes import node
from tests.lab.kubernetes.manifests import PYTHON, STOP_FILE, TRAINER
from tests.ship.checks import FETCH, METRICS, capabilities, samples_in, series
from tests.support import report

ENOUGH_SAMPLES = 100
_CONTAINERS = {"train": TRAINER["name"], "loader": TRAINER["name"], "python3": PYTHON["name"]}


def has_enough_samples(pack, comm):
    """Stacks are cut short while an emulated hrrd still reads the binaries. If that lasts, the checks will say so."""
    processes = pack.processes(comm)
    whole, taken = sum(p["stack_ends"]["complete"] for p in processes), sum(p["samples"] for p in processes)
    return whole > 2 * ENOUGH_SAMPLES or taken > 20 * ENOUGH_SAMPLES


def _job_processes(pack):
    return [process for process in pack.processes("python3") if process["script"] == "job.py"]


def _workload(pack):
    """The three processes of a pod with the trainer and the Python program."""
    [train], [loader], [python] = pack.processes("train"), pack.processes("loader"), _job_processes(pack)
    return train, loader, python


def holds_only(recorder, expected):
    script = 'for status in $(grep -l "^Name:.hrrd$" /proc/[0-9]*/status); do grep ^CapEff "$status"; done'
    held = [capabilities(line) for line in recorder.exec("hrrd", "sh", "-c", script).stdout.splitlines()]
    assert held == [expected], held


def names_native_functions(pack):
    decoding, augmenting = (samples_in(pack.report, "loader", name) for name in ("decode_images", "augment"))
    assert decoding > ENOUGH_SAMPLES and decoding > 2 * augmenting > 0, (decoding, augmenting)
    return f"{decoding} samples in decode_images, {augmenting} in augment"


def has_python_frames(pack):
    [process] = _job_processes(pack)
    functions = {function["name"]: function for function in process["functions"]}
    inner, outer = functions["multiply"], functions["run_until"]
    assert inner["module"] == "job.py" and inner["lines"], inner
    assert min(inner["total_samples"], outer["total_samples"]) > ENOUGH_SAMPLES, (inner, outer)
    return f"{inner['total_samples']} of {process['samples']} samples in multiply (job.py)"


def labels_match(pack, pod):
    """They are compared with what the API server says."""
    of_pod = {"pod": pod.name, "namespace": pod.namespace, "pod_uid": pod.state()["metadata"]["uid"]}
    for process in _workload(pack):
        container = pod.container_id(_CONTAINERS[process["comm"]])
        assert process["labels"] == of_pod | {"container": container}, process["labels"]
        assert process["host"] == node.NAME, process["host"]


def holds_one_pod(pack, pod):
    assert {process["labels"].get("pod") for process in pack.report["processes"]} == {pod.name}


def reads_the_gpu(pack):
    """The trainer keeps ccs0 busy for 400 ms of each step, and then waits for its loader for 600 ms or more."""
    train = _workload(pack)[0]
    busy = {
        reading["labels"]["engine"]: reading["share"]
        for reading in train["gpu"]
        if reading["name"] == "gpu_engine_busy" and reading["labels"]["pci_bdf"] == FIRST
    }
    [gpu] = [gpu for job in report(pack.path, "--gpu-idle")["jobs"] for gpu in job["gpus"]]
    assert 0.25 < busy["ccs0"] < 0.42 and busy["rcs0"] == 0, busy
    assert gpu["figure"] == "process" and 0.58 < gpu["idle_share"] < 0.75, gpu
    assert gpu["functions"][0]["name"] == "decode_images", gpu["functions"][:3]
    return f"ccs0 is {busy['ccs0']:.0%} busy; the job's own time shows {gpu['idle_share']:.0%} idle, in decode_images"


def metrics_name_the_pod(recorder, pod):
    scrape = recorder.exec("hrrd", *FETCH, METRICS).stdout
    of_pod = {"pod": pod.name, "namespace": pod.namespace}
    assert sum(sample.value for sample in series(scrape, "hrrd_workload_cpu_seconds_total", **of_pod)) > 10, scrape
    [train] = series(scrape, "hrrd_process_info", comm="train", **of_pod)
    busy = series(scrape, "hrrd_gpu_process_busy_seconds_total", pid=train.labels["pid"])
    assert sum(sample.value for sample in busy) > 10, busy


def completes(kubectl, name, pods):
    """And with every container's exit code at 0, the sidecar's too."""

    def ending():
        conditions = kubectl.get("job", name)["status"].get("conditions", ())
        return [condition["type"] for condition in conditions if condition["type"] in ("Complete", "Failed")]

    assert kubectl.wait_for(ending, f"the end of {name}") == ["Complete"]
    for pod in pods:
        for status in pod.containers().values():
            assert (status["state"]["terminated"]["exitCode"], status["restartCount"]) == (0, 0), status


def completes_when_told(kubectl, name, pods):
    for pod in pods:
        pod.exec(PYTHON["name"], "touch", STOP_FILE, check=False)  # the container may end before this does
    completes(kubectl, name, pods)


def are_closed(pack, count):
    """Every archive in the pack is, and `count` of them are the workload's."""
    pack.verify()
    complete = {(process["comm"], process["pid"]): process["complete"] for process in pack.report["processes"]}
    assert all(complete.values()), complete
    assert len(pack.processes("train") + pack.processes("loader") + _job_processes(pack)) == count, complete
    return f"{len(complete)} complete"


def have_ranks(packs, name, pods):
    """`pods` are those of an Indexed Job, in order."""
    found = sorted((p["labels"] for pack in packs for p in _job_processes(pack)), key=lambda labels: labels["pod"])
    shown = [{key: value for key, value in one.items() if key not in ("container", "pod_uid")} for one in found]
    expected = [(pod.name, str(index), f"{pod.namespace}/{name}") for index, pod in enumerate(pods)]
    assert [(labels["pod"], labels.get("rank"), labels.get("job")) for labels in found] == expected, shown
    return shown


def has_the_crash(pack):
    [process] = _job_processes(pack)
    functions = [frame["function"] for frame in process["crash"]["frames"] if frame["kind"] == "python"]
    assert process["crash"]["signal"] == signal.SIGSEGV and "run_until" in functions, process["crash"]
    return f"SIGSEGV in {functions[0]}"
