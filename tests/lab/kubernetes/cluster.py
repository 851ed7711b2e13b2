"""Puts the control plane and the node together."""

import contextlib

from tests.lab.kubernetes import supplies
from tests.lab.kubernetes.control_plane import control_plane, free_ports, make_credentials, write_kubeconfig
from tests.lab.kubernetes.kubectl import Kubectl
from tests.lab.kubernetes.node import node


@contextlib.contextmanager
def cluster(scratch, logs):
    """Gives kubectl, once the node is ready for pods."""
    programs, [port] = supplies.kubernetes_programs(), free_ports(1)
    (private := scratch / "control-plane").mkdir(0o700)
    make_credentials(private)
    kubectl = Kubectl(programs, write_kubeconfig(private / "kubeconfig", f"127.0.0.1:{port}"), logs)
    with control_plane(programs, kubectl, port), node(programs, scratch, kubectl, port):
        yield kubectl
