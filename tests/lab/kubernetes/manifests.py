"""The shipped manifests as the lab applies them, with every change in plain sight, and what the lab adds to them."""

import copy
import shutil
import tempfile
from pathlib import Path

import yaml

from tests.lab.kubernetes.node import GPU_RESOURCE
from tests.lab.kubernetes.supplies import WORKLOAD
from tests.ship.engine import IMAGE
from tests.support import ROOT

STOP_FILE = "/tmp/stop"
# Under emulation, hrrd would otherwise stop sampling to keep within these budgets.
_NO_BUDGETS = ({"name": "HRRD_MAX_CPU", "value": "200%"}, {"name": "HRRD_MAX_SLOWDOWN", "value": "none"})
PYTHON = {"name": "python", "image": WORKLOAD, "command": ["python3", "/app/job.py", STOP_FILE]}
TRAINER = {
    "name": "trainer",
    "image": WORKLOAD,
    "command": ["sh", "-c", "exec /app/train 5 100000 5>/dev/dri/renderD128"],
    "resources": {"limits": {GPU_RESOURCE: 1}},
}
# What a cluster's storage class would provide.
VOLUME = {
    "apiVersion": "v1",
    "kind": "PersistentVolume",
    "metadata": {"name": "archives"},
    "spec": {
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "10Gi"},
        "local": {"path": "/srv"},
        "nodeAffinity": {
            "required": {
                "nodeSelectorTerms": [{"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]}]
            }
        },
    },
}


def _shipped(kubectl, *, patches=(), **settings):
    """The objects, by kind, that the shipped kustomization gives with the lab's images and these settings."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "containers/kubernetes", folder, dirs_exist_ok=True)
        path = Path(folder, "kustomization.yaml")
        names = {"hrrd": IMAGE.split(":"), "docker.io/library/python": WORKLOAD.split(":")}
        images = [{"name": old, "newName": name, "newTag": tag} for old, (name, tag) in names.items()]
        changes = {"images": images, "patches": [{"path": name} for name in patches], **settings}
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | changes))
        return {document["kind"]: document for document in yaml.safe_load_all(kubectl("kustomize", folder).stdout)}


def _pod_of(document):
    return document["spec"]["template"]["spec"]


def sidecar_example(kubectl):
    """The claim and the Job, changed only in their images."""
    objects = _shipped(kubectl, resources=["sidecar.yaml"])
    return objects["PersistentVolumeClaim"], objects["Job"]


def daemonset(kubectl, *patches):
    objects = _shipped(kubectl, patches=patches)
    _pod_of(objects["DaemonSet"])["containers"][0]["env"].extend(_NO_BUDGETS)
    return objects


def job(name, containers, *, sidecar_of=None, pods=1):
    """It has the sidecar of the example Job that is given. Without one, it runs as root, as most images do."""
    pod = copy.deepcopy(_pod_of(sidecar_of)) if sidecar_of else {"restartPolicy": "Never"}
    for sidecar in pod.get("initContainers", ()):
        sidecar["env"].extend(_NO_BUDGETS)
    spec = {"backoffLimit": 0, "template": {"spec": pod | {"containers": containers}}}
    if pods > 1:
        spec |= {"completionMode": "Indexed", "completions": pods, "parallelism": pods}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def reader(name, document):
    """A pod that only waits, with the user and the archive's volume of this Job or DaemonSet."""
    pod = _pod_of(document)
    [volume] = [volume for volume in pod["volumes"] if "archive" in volume["name"]]
    container = {
        "name": "hrrd",
        "image": IMAGE,
        "imagePullPolicy": "Never",
        "command": ["sleep", "infinity"],
        "volumeMounts": [{"name": "archives", "mountPath": "/var/lib/hrrd", "readOnly": True}],
    }
    spec = {
        "containers": [container],
        "volumes": [volume | {"name": "archives"}],
        "securityContext": {key: pod["securityContext"][key] for key in ("runAsUser", "runAsGroup")},
        "terminationGracePeriodSeconds": 1,
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
