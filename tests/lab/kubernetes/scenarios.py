"""The order in which pods are started, checked and ended. Few run at a time, since the guest is slow."""

import time

from tests.lab.kubernetes import checks, manifests
from tests.lab.kubernetes.manifests import PYTHON, TRAINER
from tests.lab.kubernetes.pods import Pod, pods_of, start_job
from tests.ship.checks import ALL_USERS, FETCH, METRICS, PERFMON, series

_RECORDING_S = 60
_DAEMONSET = ("--namespace=hrrd", "daemonset/hrrd", "--ignore-not-found")


def _pack_when_sampled(recorder, comms, *filters):
    def pack_later():
        time.sleep(_RECORDING_S)  # a pack takes the guest's CPUs from the job
        pack = recorder.pack(*filters)
        return pack and all(checks.has_enough_samples(pack, comm) for comm in comms) and pack

    return recorder.kubectl.wait_for(pack_later, "enough samples in a pack")


def _check_a_running_pod(results, kind, recorder, pod, *filters):
    pack = _pack_when_sampled(recorder, ("loader", "python3"), *filters)
    results.check(f"{kind}: kubectl exec gives a pack of the pod alone", checks.holds_one_pod, pack, pod)
    results.check(f"{kind}: functions in another container have names", checks.names_native_functions, pack)
    results.check(f"{kind}: stacks have Python frames", checks.has_python_frames, pack)
    results.check(f"{kind}: pod, namespace, container and node are named", checks.labels_match, pack, pod)
    results.check(f"{kind}: the GPU is read", checks.reads_the_gpu, pack)
    results.check(f"{kind}: the metrics name the pod", checks.metrics_name_the_pod, recorder, pod)


def _wait_for_capture(recorder, pod):
    container = pod.container_id(PYTHON["name"])

    def is_captured():
        scrape = recorder.exec("hrrd", *FETCH, METRICS, check=False).stdout
        pids = [one.labels["pid"] for one in series(scrape, "hrrd_process_info", comm="python3", container=container)]
        return any(one.value > 5 for pid in pids for one in series(scrape, "hrrd_process_cpu_seconds_total", pid=pid))

    recorder.kubectl.wait_for(is_captured, f"the capture of {pod.name}")


def _start_reader(kubectl, name, document):
    kubectl.apply(manifests.reader(name, document))
    return Pod(kubectl, "default", name).wait_until_ready()


def _delete(kubectl, *what):
    kubectl("delete", "--cascade=foreground", *what)


def sidecar(kubectl, results):
    claim, example = manifests.sidecar_example(kubectl)
    kubectl.apply(manifests.VOLUME, claim)
    pods = start_job(kubectl, example)
    results.check("sidecar: the example Job completes", checks.completes, kubectl, example["metadata"]["name"], pods)

    [pod] = start_job(kubectl, manifests.job("train", [TRAINER, PYTHON], sidecar_of=example))
    results.check("sidecar: hrrd holds only CAP_PERFMON", checks.holds_only, pod.wait_until_serving(), PERFMON)
    _check_a_running_pod(results, "sidecar", pod, pod)
    _delete(kubectl, "job/train")
    reader = _start_reader(kubectl, "claim-reader", example)
    left = reader.pack(f"/var/lib/hrrd/{pod.name}")
    results.check("sidecar: deleting the pod closes its archives", checks.are_closed, left, 3)

    pods = start_job(kubectl, manifests.job("indexed", [PYTHON], sidecar_of=example, pods=2))
    for pod in pods:
        _wait_for_capture(pod.wait_until_serving(), pod)
    results.check("sidecar: an Indexed Job completes", checks.completes_when_told, kubectl, "indexed", pods)
    packs = [reader.pack(f"/var/lib/hrrd/{pod.name}") for pod in pods]
    results.check("sidecar: a pod that completes closes its archives", checks.are_closed, packs[0], 1)
    results.check("sidecar: the Indexed Job's pods are ranks", checks.have_ranks, packs, "indexed", pods)


def _start_daemonset(kubectl, objects):
    kubectl.apply(*objects)
    [recorder] = pods_of(kubectl, "app.kubernetes.io/name=hrrd", namespace="hrrd")
    return recorder.wait_until_serving()


def daemonset(kubectl, results):
    shipped = manifests.daemonset(kubectl)
    recorder = _start_daemonset(kubectl, shipped.values())
    results.check("DaemonSet: hrrd is ready, with its three capabilities", checks.holds_only, recorder, ALL_USERS)

    pods = start_job(kubectl, manifests.job("ranks", [PYTHON], pods=2))
    for pod in pods:
        _wait_for_capture(recorder, pod.wait_until_ready())
    results.check("DaemonSet: an Indexed Job completes", checks.completes_when_told, kubectl, "ranks", pods)
    packs = [recorder.pack("--pod", pod.name) for pod in pods]
    results.check("DaemonSet: the Indexed Job's pods are ranks", checks.have_ranks, packs, "ranks", pods)

    [pod] = start_job(kubectl, manifests.job("as-root", [TRAINER, PYTHON]))
    _check_a_running_pod(results, "DaemonSet", recorder, pod.wait_until_ready(), "--pod", pod.name, "--since", "-1h")
    _delete(kubectl, *_DAEMONSET)
    _delete(kubectl, "job/as-root")
    left = _start_reader(kubectl, "node-reader", shipped["DaemonSet"]).pack("--pod", pod.name)
    results.check("DaemonSet: deleting it closes the archives of running processes", checks.are_closed, left, 3)


def variants(kubectl, results):
    """After `daemonset`, these start on the archive that it has left on the node."""
    recorder = _start_daemonset(kubectl, manifests.daemonset(kubectl, "daemonset-crio.yaml").values())
    # The kernel keeps such a signal from the first process of a pid namespace, so a shell is that process.
    behind_a_shell = PYTHON | {"command": ["sh", "-c", '"$@" & echo $! > /tmp/pid; wait', "sh", *PYTHON["command"]]}
    [pod] = start_job(kubectl, manifests.job("crash", [behind_a_shell]))
    _pack_when_sampled(recorder, ["python3"], "--pod", pod.wait_until_ready().name)
    pod.exec(PYTHON["name"], "sh", "-c", "kill -SEGV $(cat /tmp/pid)", check=False)
    kubectl.wait_for(lambda: pod.state()["status"]["phase"] != "Running", "the crash")
    pack = recorder.pack("--pod", pod.name)
    results.check("CRI-O variant: under the shipped seccomp profile, a crash has its stack", checks.has_the_crash, pack)
    _delete(kubectl, *_DAEMONSET)

    recorder = _start_daemonset(kubectl, manifests.daemonset(kubectl, "daemonset-amd.yaml").values())
    [pod] = start_job(kubectl, manifests.job("beside-privileged", [PYTHON]))
    pack = _pack_when_sampled(recorder, ["python3"], "--pod", pod.wait_until_ready().name)
    results.check("AMD variant: a privileged hrrd names the pod and has Python frames", checks.has_python_frames, pack)


SCENARIOS = {"sidecar": sidecar, "daemonset": daemonset, "variants": variants}


def run_scenario(name, kubectl, results):
    """Afterwards its pods are removed, and their logs are kept."""
    with results.failing_as(f"{name}: a step that the remaining checks need"):
        SCENARIOS[name](kubectl, results)
    state = [kubectl("describe", "pods", "--all-namespaces").stdout]
    for pod in kubectl.get("pods", "--all-namespaces")["items"]:
        state += [pod["metadata"]["name"], Pod(kubectl, pod["metadata"]["namespace"], pod["metadata"]["name"]).log()]
    (kubectl.logs / f"{name}.log").write_text("\n".join(state))
    _delete(kubectl, *_DAEMONSET)
    _delete(kubectl, "jobs,pods", "--all")
