"""What the cluster is made from: Kubernetes' programs, the node's root filesystem, and the images."""

import shutil
import tarfile

from tests import programs
from tests.lab.kubernetes import HERE
from tests.ship.engine import BASE, IMAGE, podman_with_image
from tests.ship.supplies import cached, debian, run

PROGRAMS = ("micromamba", "mmdebstrap", "podman", "runc", "mke2fs", "openssl")
WORKLOAD, PAUSE = "localhost/workload:lab", "localhost/pause:lab"  # the kubelet would pull a "latest"


def kubernetes_programs():
    """The folder with conda-forge's etcd, kubectl, kubelet and control plane."""
    create = ("micromamba", "create", "-q", "-y", "--override-channels", "-c", "conda-forge")
    packages = ("kubernetes-server=1.34", "kubernetes-client=1.34", "etcd")
    return cached("kubernetes", packages, lambda path: run(*create, "-p", path, *packages, timeout=900)) / "bin"


def node_root():
    """Debian 13, for its containerd."""
    packages = ("containerd", "runc", "containernetworking-plugins", "catatonit", "mount", "iproute2", "python3-grpcio")
    return debian("node", "trixie", *packages)


def save_images(path, scratch):
    """hrrd's image, one with programs at paths that no other container has, and the one that holds a pod open."""
    (context := scratch / "workload").mkdir()
    programs.build_for_guests(context)
    shutil.copy(HERE / "job.py", context)
    (context / "Containerfile").write_text(f"FROM {BASE}\nCOPY --chmod=755 train workload job.py /app/\n")
    with tarfile.open(scratch / "pause.tar", "w") as pause:
        pause.add(node_root() / "usr/bin/catatonit", "pause")
    with podman_with_image(scratch) as podman:
        podman("build", "--isolation=chroot", "--pull-never", "-t", WORKLOAD, context)
        podman("import", '--change=ENTRYPOINT ["/pause", "-P"]', "--change=USER 65535", pause.name, PAUSE)
        podman("save", "--multi-image-archive", "-o", path, IMAGE, WORKLOAD, PAUSE)
