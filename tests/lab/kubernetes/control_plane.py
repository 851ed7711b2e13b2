"""Runs etcd, the API server, the scheduler and the controller manager on this machine, where they are quick.

All that listens does so on loopback, and admits only the holder of one key, which is made for the run.
"""

import contextlib
import json
import socket
import subprocess

from tests.ship.supplies import run
from tests.support import wait_for

API_IN_GUEST = "10.0.2.100"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def make_credentials(folder):
    """One certificate is the authority, every server's and every client's."""
    names = f"DNS:localhost,IP:127.0.0.1,IP:{API_IN_GUEST}"
    run(
        *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", 2),
        *("-subj", "/O=system:masters/CN=lab", "-addext", f"subjectAltName={names}"),
        *("-keyout", folder / "key.pem", "-out", folder / "certificate.pem"),
    )


def write_kubeconfig(path, address):
    """For a client that has the credentials in the same folder."""
    cluster = {"server": f"https://{address}", "certificate-authority": "certificate.pem"}
    config = {
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": {"client-certificate": "certificate.pem", "client-key": "key.pem"}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "current-context": "lab",
    }
    path.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
    return path


@contextlib.contextmanager
def control_plane(programs, kubectl, port):
    folder = kubectl.config.parent
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    clients, peers = (f"https://127.0.0.1:{number}" for number in free_ports(2))
    tls = (f"cert-file={certificate}", f"key-file={key}", f"trusted-ca-file={certificate}", "client-cert-auth")

    with contextlib.ExitStack() as stack:

        def start(name, *flags):
            with open(kubectl.logs / f"{name}.log", "w") as log:
                command = [programs / name, *(f"--{flag}" for flag in flags)]
                process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            stack.callback(process.wait)
            stack.callback(process.kill)

        start(
            *("etcd", f"data-dir={folder}/etcd", f"listen-client-urls={clients}", f"advertise-client-urls={clients}"),
            *(f"listen-peer-urls={peers}", f"initial-advertise-peer-urls={peers}", f"initial-cluster=default={peers}"),
            *(*tls, *(f"peer-{flag}" for flag in tls)),
        )
        start(
            *("kube-apiserver", "bind-address=127.0.0.1", f"secure-port={port}", "advertise-address=127.0.0.1"),
            *("endpoint-reconciler-type=none", "service-cluster-ip-range=10.96.0.0/24", "allow-privileged"),
            *("authorization-mode=RBAC", "anonymous-auth=false", f"client-ca-file={certificate}"),
            *(f"tls-cert-file={certificate}", f"tls-private-key-file={key}", f"etcd-servers={clients}"),
            *(f"etcd-cafile={certificate}", f"etcd-certfile={certificate}", f"etcd-keyfile={key}"),
            *(f"kubelet-client-certificate={certificate}", f"kubelet-client-key={key}"),
            *(f"kubelet-certificate-authority={certificate}", "kubelet-preferred-address-types=Hostname"),
            *("service-account-issuer=lab", f"service-account-key-file={certificate}"),
            f"service-account-signing-key-file={key}",
            "watch-cache=false",  # which needs a newer etcd
        )
        wait_for(lambda: kubectl("get", "--raw=/readyz", check=False).returncode == 0, "the API server", 180)
        client = (f"kubeconfig={kubectl.config}", "secure-port=0", "leader-elect=false")
        start("kube-scheduler", *client)
        start(
            *("kube-controller-manager", *client, f"root-ca-file={certificate}", "node-monitor-grace-period=10m"),
            f"flex-volume-plugin-dir={folder}/plugins",  # which it would otherwise make under /usr
        )
        yield
