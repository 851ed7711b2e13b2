"""The shipped files, before anything runs them."""

import json
import os
import re
import shutil
import sys

import pytest
import yaml

from hrrd.config.budgets import cpu_share
from hrrd.config.settings import Settings
from tests.ship.supplies import run
from tests.support import ROOT, hrrd, require_program

KUBERNETES = ROOT / "containers/kubernetes"
INSTALL = ROOT / "systemd/install"


def documents(name):
    return {document["kind"]: document for document in yaml.safe_load_all((KUBERNETES / name).read_text())}


def hrrd_container(name, kind):
    pod = documents(name)[kind]["spec"]["template"]["spec"]
    [container] = [c for c in pod["initContainers"] + pod["containers"] if c["name"] == "hrrd"]
    return pod, container


def validate(*paths):
    return run(sys.executable, "-m", "kubernetes_validate", "--strict", *paths, check=False)


def test_the_manifests_pass_strict_validation_and_a_misspelt_one_does_not(tmp_path):
    done = validate(KUBERNETES / "sidecar.yaml", KUBERNETES / "daemonset.yaml")
    assert done.returncode == 0 and done.stdout.count("INFO") == 5, done.stdout + done.stderr
    misspelt = tmp_path / "misspelt.yaml"
    misspelt.write_text((KUBERNETES / "daemonset.yaml").read_text().replace("hostPID", "hostPid"))
    assert validate(misspelt).returncode != 0


def patched(tmp_path, manifest, *patches):
    """The pod and hrrd's container, as kubectl makes them, once they have passed validation."""
    for name in (manifest, *patches):
        shutil.copy(KUBERNETES / name, tmp_path)
    kustomization = {"resources": [manifest], "patches": [{"path": name} for name in patches]}
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    (tmp_path / "whole.yaml").write_text(run(require_program("kubectl"), "kustomize", tmp_path).stdout)
    done = validate(tmp_path / "whole.yaml")
    assert done.returncode == 0, done.stdout + done.stderr
    return hrrd_container(tmp_path / "whole.yaml", "Job" if manifest == "sidecar.yaml" else "DaemonSet")


def test_the_daemonsets_variants(tmp_path):
    names = re.findall(r"path: (\S+)", (KUBERNETES / "kustomization.yaml").read_text())
    assert sorted(names) == sorted(path.name for path in KUBERNETES.glob("daemonset-*"))
    pod, container = patched(tmp_path, "daemonset.yaml", *names)
    assert (
        pod["runtimeClassName"] == "nvidia" and {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"} in container["env"]
    )
    context, [init] = container["securityContext"], pod["initContainers"]
    assert context["seccompProfile"] == {"type": "Localhost", "localhostProfile": "hrrd.json"}
    of_init = (pod["securityContext"] | init["securityContext"])["seccompProfile"]
    assert of_init == {"type": "RuntimeDefault"}, "the init container needs chown, which hrrd's profile refuses"
    assert context["privileged"] and context["allowPrivilegeEscalation"], "the API refuses the first without the second"


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_the_sidecars_variants_take_no_gpu_and_no_more_rights_for_hrrd(tmp_path, vendor):
    pod, sidecar = patched(tmp_path, "sidecar.yaml", f"sidecar-{vendor}.yaml")
    plain = hrrd_container("sidecar.yaml", "Job")[1]
    assert pod["containers"][0]["resources"] == {"limits": {f"{vendor}.com/gpu": 1}}
    added = [variable["name"] for variable in sidecar.pop("env") if variable not in plain["env"]]
    assert (sidecar | {"env": plain["env"]}, added) == (plain, ["NVIDIA_VISIBLE_DEVICES"] * (vendor == "nvidia"))


def test_the_compose_variants():
    def services(vendor):
        files = [f"--file={ROOT}/containers/compose{variant}.yaml" for variant in ("", f".{vendor}")]
        command = [require_program("docker-compose"), *files, "config", "--format=json"]
        return json.loads(run(*command, env=os.environ | {"RENDER_GID": "109"}).stdout)["services"]

    assert [bool(service["gpus"]) for service in services("nvidia").values()] == [True, True]
    amd = services("amd")
    assert (len(amd["workload"]["devices"]), amd["workload"]["group_add"]) == (2, ["109"])


def test_the_sidecar_asks_only_for_perfmon_and_nothing_waits_for_it():
    pod, sidecar = hrrd_container("sidecar.yaml", "Job")
    assert sidecar["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["PERFMON"]}
    assert sidecar in pod["initContainers"] and sidecar["restartPolicy"] == "Always"
    assert not [key for key in sidecar if key.endswith("Probe") or key == "lifecycle"]


@pytest.mark.parametrize("manifest", [("sidecar.yaml", "Job"), ("daemonset.yaml", "DaemonSet")])
def test_hrrd_requests_the_cpu_that_its_budget_counts_on(manifest):
    """On a full node it gets no more. With less, it falls behind while it is within its budget, so nothing is cut."""
    assert cpu_share(hrrd_container(*manifest)[1]["resources"]["requests"]["cpu"]) >= Settings.max_cpu


def test_prometheus_accepts_the_scrape_configuration_and_its_port_is_in_both_manifests(tmp_path):
    [job] = yaml.safe_load((KUBERNETES / "prometheus.yaml").read_text())["scrape_configs"]
    assert job.pop("kubernetes_sd_configs") == [{"role": "pod"}]  # Debian builds Prometheus without this discovery
    (tmp_path / "rest.yaml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
    run(require_program("promtool"), "check", "config", tmp_path / "rest.yaml")
    for manifest in (("sidecar.yaml", "Job"), ("daemonset.yaml", "DaemonSet")):
        [port] = hrrd_container(*manifest)[1]["ports"]
        assert re.fullmatch(job["relabel_configs"][0]["regex"], f"{port['name']};Running")


def test_serve_accepts_every_shipped_setting_commented_out_or_not(tmp_path):
    examples = [
        (ROOT / "systemd/hrrd.toml").read_text(),
        documents("daemonset.yaml")["ConfigMap"]["data"]["hrrd.toml"],
    ]
    compose = yaml.safe_load((ROOT / "containers/compose.yaml").read_text())
    commands = [hrrd_container("sidecar.yaml", "Job")[1]["args"], compose["services"]["hrrd"]["command"]]
    for example, command in zip(examples, commands, strict=True):
        (tmp_path / "hrrd.toml").write_text(re.sub(r"^#(?=[\w\[])", "", example, flags=re.M))
        hrrd(*command, "--check-config", "--config", tmp_path / "hrrd.toml")


def test_every_system_call_of_the_profile_exists():
    """A runtime passes over a misspelt name in silence."""
    known = set(run(require_program("systemd-analyze"), "syscall-filter", "@known").stdout.split())
    rules = json.loads((ROOT / "containers/seccomp.json").read_text())["syscalls"]
    assert {name for rule in rules for name in rule["names"]} - known <= {"fchmodat2"}  # newer than systemd 252


def test_the_installer_passes_shellcheck():
    run(require_program("shellcheck"), INSTALL)


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--al-users"], "unknown option"), (["--python"], "needs a value"), (["--extras=all,gpu"], "extra named gpu")],
)
def test_the_installer_refuses_wrong_usage_before_it_looks_at_the_host(options, message):
    done = run(INSTALL, *options, check=False)
    assert done.returncode == 2 and message in done.stderr and done.stderr.count("\n") == 1
