"""Boots the lab's guest as the cluster's one node, with a disk, containerd, a kubelet and the test driver's GPU.

The guest's network leads only to the API server, and only the kubelet's port is forwarded to it, from loopback.
That is why the node is named localhost: the API server looks for a kubelet under its node's name.
"""

import contextlib
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

from tests.lab import kernels, machine
from tests.lab.kubernetes import HERE, supplies
from tests.lab.kubernetes.control_plane import API_IN_GUEST, free_ports, write_kubeconfig
from tests.lab.tools import run
from tests.ship.engine import SECCOMP

NAME, GPU_RESOURCE = "localhost", "gpu.intel.com/xe"
_MODULES = ("virtio_net", "veth", "virtio_blk", "crc32c_generic", "ext4")
_LONGEST_LIFE_S = 7200
_CONTAINERD = f"""version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{supplies.PAUSE}"
cni.bin_dir = "/usr/lib/cni"
"""
_NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}],
}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "tlsCertFile": "certificate.pem",
    "tlsPrivateKeyFile": "key.pem",
    "authentication": {"x509": {"clientCAFile": "certificate.pem"}},
    "resolvConf": "",
    "makeIPTablesUtilChains": False,
    "runtimeRequestTimeout": "10m",
}


def _fill(shared, scratch, programs, credentials, kubelet_port):
    shared.mkdir()
    supplies.save_images(shared / "images.tar", scratch)
    for path in (programs / "kubelet", HERE / "device_plugin.py", SECCOMP, *credentials.glob("*.pem")):
        shutil.copy(path, shared)
    write_kubeconfig(shared / "kubeconfig", f"{API_IN_GUEST}:443")
    (shared / "containerd.toml").write_text(_CONTAINERD)
    (shared / "network.conflist").write_text(json.dumps(_NETWORK))
    (shared / "kubelet.json").write_text(json.dumps(_KUBELET | {"port": kubelet_port}))


def _hardware(disk, api_port, kubelet_port):
    to_api = f"guestfwd=tcp:{API_IN_GUEST}:443-cmd:busybox nc 127.0.0.1 {api_port}"
    to_kubelet = f"hostfwd=tcp:127.0.0.1:{kubelet_port}-:{kubelet_port}"
    return [
        *("-netdev", f"user,id=net,restrict=on,ipv6=off,{to_api},{to_kubelet}"),
        *("-device", "virtio-net-pci,netdev=net,addr=09.0,romfile="),
        *("-drive", f"if=none,id=disk,format=raw,snapshot=on,file={disk}"),
        *("-device", "virtio-blk-pci,drive=disk,addr=0a.0"),
    ]


@contextlib.contextmanager
def node(programs, scratch, kubectl, api_port):
    """Waits until the node offers its GPU. What the guest prints goes to node.log."""
    shared, disk, [kubelet_port] = scratch / "shared", scratch / "disk", free_ports(1)
    kernel = kernels.prepare("6.12", _MODULES)
    _fill(shared, scratch, programs, kubectl.config.parent, kubelet_port)
    run("mke2fs", "-q", "-t", "ext4", "-E", "lazy_itable_init=0", "-d", supplies.node_root(), disk, "20G")
    command = ["unshare", "--mount", "sh", HERE / "start-node", shared, GPU_RESOURCE]
    options = {
        "hardware": _hardware(disk, api_port, kubelet_port),
        "kernel_options": "tsc=reliable",  # Go's programs read the clock all the time, and the HPET is slow to emulate
        "memory_mib": 6144,
        "timeout_s": _LONGEST_LIFE_S,
    }

    def offers_its_gpu():
        return any(one["status"]["allocatable"].get(GPU_RESOURCE) == "1" for one in kubectl.get("nodes")["items"])

    reading, writing = os.pipe()
    with (
        open(kubectl.logs / "node.log", "w") as log,
        open(reading) as keyboard,
        open(writing, "w", buffering=1) as shell,
        ThreadPoolExecutor(1) as thread,
    ):
        guest = thread.submit(
            machine.boot, kernel, command, stdin=keyboard, stdout=log, stderr=subprocess.STDOUT, **options
        )
        kubectl.node_has_ended = guest.done
        try:
            kubectl.wait_for(offers_its_gpu, "the node's registration")
            yield
        finally:
            print("exit", file=shell)
            guest.result()
