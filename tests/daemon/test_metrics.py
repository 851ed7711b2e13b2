"""What Prometheus sees, and the endpoint that it asks."""

import json
import re
import socket
import ssl
import struct
import subprocess
import time
import urllib.error
import urllib.request

import pytest
import yaml
from prometheus_client import CollectorRegistry
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from hrrd.daemon.metrics.endpoint import MAX_REQUEST_BYTES, Endpoint
from hrrd.host.procfs import process_cpu_ns
from tests.prometheus import Prometheus, dashboard_queries
from tests.push.stores import StandInStore
from tests.support import ROOT, require_program, wait_for


@pytest.mark.slow
def test_a_real_prometheus_gets_the_rate_and_answers_the_dashboard(serve, named, spawn, tmp_path, stolen_ns):
    target = named("forever", 1000)
    daemon = serve("--comm", named.name)
    prometheus = Prometheus(spawn, tmp_path, daemon.url)
    series = f'hrrd_process_cpu_seconds_total{{pid="{target.pid}"}}'
    start = (time.monotonic_ns(), process_cpu_ns(target.pid))
    wait_for(lambda: prometheus.query(f"count_over_time({series}[1m]) >= 16"), "16 scrapes")
    elapsed_ns, used_ns = time.monotonic_ns() - start[0], process_cpu_ns(target.pid) - start[1]
    [rate] = prometheus.query(f"rate({series}[15s])")
    # The counter moves about once a second, so each end of the range can lag by that much.
    assert rate == pytest.approx(used_ns / elapsed_ns, abs=0.1 * rate + stolen_ns() / elapsed_ns)
    answers = {query: prometheus.query(query) for query in dashboard_queries()}
    assert [query for query, values in answers.items() if not values and "hrrd_gpu_" not in query] == []


ALERTS = {
    "HrrdDown": {'up{job="hrrd"}': ("1x200", "0x200")},
    "HrrdSourceFailed": {
        'hrrd_source_problem{source="perf", reason="refused"}': ("1x200", "1x200"),
        'hrrd_source_state{source="perf", state="failed"}': ("0x200", "1x200"),
    },
    "HrrdLosingSamples": {
        "hrrd_samples_total": ("0+1000x200",) * 2,
        "hrrd_archive_dropped_samples_total": ("0x200",) * 2,
        "hrrd_lost_samples_total": ("0+5x200", "0+20x200"),
    },
    "HrrdProcessesWaiting": {"hrrd_waiting_processes": ("0x175 3x25", "3x200")},
    "HrrdThrottled": {"hrrd_throttled_processes": ("0x200", "2x200")},
    "HrrdNotWriting": {'hrrd_source_state{source="archive", state="failed"}': ("0x200", "0x177 1x3")},
    "HrrdPushLagging": {"hrrd_push_lag_seconds": ("20x160 900x5 20x40", "20x160 20+60x40")},
    "HrrdPushSkipping": {
        'hrrd_push_skipped_seconds_total{reason="no_cpu_time"}': ("0+60x200",) * 2,
        'hrrd_push_skipped_seconds_total{reason="refused"}': ("0x175 10x25", "0+10x200"),
    },
    "HrrdReloadFailed": {"hrrd_config_ok": ("1x200", "0x200")},
    "HrrdLeftPaused": {"hrrd_paused": ("0x100 1x100", "1x200")},
    "JobHung": {
        'hrrd_finding_active{kind="hang"}': ("1x100 stale", "_x180 1"),
        'hrrd_finding_active{kind="straggler"}': ("1x200",) * 2,
    },
    "JobHasStraggler": {'hrrd_finding_active{kind="straggler"}': ("_x178 1x3", "_x170 1x30")},
    "JobDied": {
        'hrrd_exits_total{reason="success"}': ("0+1x200",) * 2,
        'hrrd_exits_total{reason="oom"}': ("0x100 1x100", "0x175 1x25"),
    },
    "RankMostlyBlocked": {
        'hrrd_process_blocked_seconds_total{pid="7"}': ("0+40x200", "0+60x200"),
        'hrrd_process_cpu_seconds_total{pid="7"}': ("0x200",) * 2,
        'hrrd_process_info{pid="7", rank="0"}': ("1x200",) * 2,
        'hrrd_gpu_process_memory_bytes{pid="7"}': ("1000x200",) * 2,
    },
    "JobWaitsForCpus": {
        'hrrd_process_run_queue_delay_seconds_total{pid="7"}': ("0+30x200",) * 2,
        'hrrd_process_cpu_seconds_total{pid="7"}': ("0+600x200", "0+30x200"),
    },
    "JobCpuThrottled": {
        'hrrd_process_cgroup_throttled_seconds_total{pid="7"}': ("0+3x200", "0+30x200"),
        'hrrd_process_cpu_seconds_total{pid="7"}': ("0+30x200",) * 2,
    },
    "GpuHeldButIdle": {
        'hrrd_gpu_group_active_seconds_total{group="ALL", pci_bdf="a"}': ("0+30x200", "0+3x200"),
        'hrrd_gpu_process_memory_bytes{pci_bdf="a", pid="7"}': ("2147483648x200",) * 2,
    },
    "GpuBusyWithoutWork": {
        'hrrd_gpu_engine_busy_seconds_total{engine="sm", pci_bdf="a"}': ("0+60x200",) * 2,
        'hrrd_gpu_sm_active_seconds_total{pci_bdf="a"}': ("0+40x200", "0+7x200"),
        'hrrd_gpu_tensor_active_seconds_total{pci_bdf="a"}': ("0x200",) * 2,
    },
    "GpuMemoryNearlyFull": {
        'hrrd_gpu_memory_used_bytes{region="vram"}': ("90x200", "99x200"),
        'hrrd_gpu_memory_total_bytes{region="vram"}': ("100x200",) * 2,
    },
    "GpuUncorrectableErrors": {'hrrd_gpu_errors_total{severity="uncorrectable"}': ("0x100 1x100", "0x175 1x25")},
    "GpuXidError": {'hrrd_gpu_errors_total{kind="xid"}': ("0x200", "0x175 1x25")},
    "GpuRowRemapping": {'hrrd_gpu_row_remapping{state="pending"}': ("0x200", "1x200")},
    "GpuHot": {"hrrd_gpu_temperature_celsius": ("80x200", "97x200")},
    "GpuThrottled": {
        'hrrd_gpu_throttle_time_seconds_total{reason="power_cap"}': ("0+60x200",) * 2,
        'hrrd_gpu_throttle_time_seconds_total{reason="hardware_thermal"}': ("0+1x200", "0+9x200"),
    },
    "GpuPcieLinkNarrow": {
        'hrrd_gpu_pcie_width_lanes{kind="actual", pci_bdf="a"}': ("8x200",) * 2,
        'hrrd_gpu_pcie_width_lanes{kind="max", pci_bdf="a"}': ("16x200",) * 2,
        'hrrd_gpu_group_active_seconds_total{group="ALL", pci_bdf="a"}': ("0x200", "0+50x200"),
    },
    "GpuFabricLinkDown": {'hrrd_gpu_fabric_links{state="up"}': ("16x200", "18x100 16x100")},
}


@pytest.mark.slow
def test_each_alert_fires_when_it_should_and_not_before(tmp_path):
    rules = ROOT / "monitoring/alerts.yaml"
    assert {rule["alert"] for rule in yaml.safe_load(rules.read_text())["groups"][0]["rules"]} == set(ALERTS)
    cases = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": values[fires]} for name, values in inputs.items()],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="{alert}", alertstate="firing"}}) or vector(0)',
                    "eval_time": "3h",
                    "exp_samples": [{"labels": "{}", "value": fires}],
                }
            ],
        }
        for alert, inputs in ALERTS.items()
        for fires in (0, 1)
    ]
    (tmp_path / "cases.yaml").write_text(json.dumps({"rule_files": [str(rules)], "tests": cases}))
    subprocess.run([require_program("promtool"), "test", "rules", tmp_path / "cases.yaml"], check=True)


def test_the_manual_lists_every_metric_and_the_alerts_use_real_ones(serve, named, shared_path, request):
    store = StandInStore()
    request.addfinalizer(store.__exit__)
    optional = ("--push", store.url, "--owner-socket", shared_path / "owners.sock")
    daemon = serve("--pid", (target := named("forever", 9000)).pid, *optional)
    daemon.wait_for_capture(target.pid)
    wait_for(lambda: daemon.series("hrrd_push_lag_seconds"), "the pusher")
    for name in ("process_page_faults", "process_context_switches", "workload_page_faults", "process_samples"):
        assert daemon.value(f"hrrd_{name}_total") is not None, name
    served = set(re.findall(r"^# TYPE (\w+)", daemon.get(), re.MULTILINE))
    listed = set(re.findall(r"`(hrrd_\w+)`", (ROOT / "docs/metrics.md").read_text()))
    assert served | {"hrrd_archive_size_bytes"} == {name for name in listed if not name.startswith("hrrd_gpu_")}
    used = set(re.findall(r"hrrd_\w+", (ROOT / "monitoring/alerts.yaml").read_text()))
    assert used <= served | set(re.findall(r"hrrd_gpu_\w+", (ROOT / "docs/gpu.md").read_text()))


def test_idle_and_broken_connections_crowd_out_no_scrape(serve, named):
    daemon = serve("--pid", (target := named("forever")).pid, "-F", 99)
    host, port = daemon.url.partition("//")[2].split(":")
    clients = [socket.create_connection((host, int(port))) for _ in range(200)]
    for client in clients[::2]:
        client.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.close()
    wait_for(lambda: sum("socket" in link for link in daemon.descriptors()) < 45, "the connections to be bounded")
    daemon.wait_for_samples(target.pid)
    assert daemon.value("hrrd_lost_samples_total") == 0 and json.loads(daemon.get("/healthz"))["status"] == "ok"
    with pytest.raises(urllib.error.HTTPError, match="404"):
        daemon.get("/")
    daemon.stop()
    for client in clients:
        client.close()


def answer_to(daemon, request):
    host, port = daemon.url.partition("//")[2].split(":")
    with socket.create_connection((host, int(port)), 60) as client:
        client.sendall(request)
        return client.makefile("rb").readline()


def test_a_request_past_the_limit_is_refused_before_it_has_ended(serve, named):
    daemon = serve("--comm", named.name)
    start = b"GET /healthz HTTP/1.0\r\nCookie: "
    assert b" 200 " in answer_to(daemon, start.ljust(MAX_REQUEST_BYTES - 4, b"x") + b"\r\n\r\n")
    assert b" 431 " in answer_to(daemon, start.ljust(MAX_REQUEST_BYTES + 1, b"x"))
    assert b" 431 " in answer_to(daemon, (start + b"x\r\n " * MAX_REQUEST_BYTES)[: MAX_REQUEST_BYTES + 1])
    assert b" 404 " in answer_to(daemon, b"GET http://[x HTTP/1.0\r\n\r\n")
    assert b" 200 " in answer_to(daemon, b"GET http://host/metrics?x=1 HTTP/1.0\r\n\r\n")
    daemon.stop()


def test_scrapes_past_their_share_of_the_cpu_get_the_last_answer_again(monkeypatch):
    class Costly(Collector):
        def collect(self):
            used_s[0] += 1.5
            yield GaugeMetricFamily("used", "", used_s[0])

    monkeypatch.setattr("hrrd.daemon.metrics.endpoint._OLDEST_ANSWER_S", 3600)
    used_s, registry = [0], CollectorRegistry()
    registry.register(Costly())
    monkeypatch.setattr(time, "thread_time", lambda: used_s[0])
    with Endpoint("127.0.0.1", 0, registry, lambda: (200, b"")) as endpoint:
        endpoint.limit_cpu(0.001)
        endpoint.start()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        answers = [opener.open(f"{endpoint.url}/metrics", timeout=60).read().split()[-1] for _ in range(5)]
        endpoint.shutdown()
    assert answers == [b"1.5", b"3.0", b"4.5", b"4.5", b"4.5"]


def test_tls_admits_only_known_clients(serve, named, tmp_path):
    for name in ("server", "client", "stranger"):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{name}.key"]
        names = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
        command = [require_program("openssl"), "req", "-x509", *key, *names, "-out", f"{name}.pem"]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    files = {"certificate": "server.pem", "key": "server.key", "client-ca": "client.pem"}
    daemon = serve("--comm", named.name, *(f"--tls-{flag}={tmp_path / name}" for flag, name in files.items()))

    def scrape(name):
        context = ssl.create_default_context(cafile=tmp_path / "server.pem")
        if name:
            context.load_cert_chain(tmp_path / f"{name}.pem", tmp_path / f"{name}.key")
        return daemon.get("/metrics", urllib.request.HTTPSHandler(context=context))

    for name in (None, "stranger"):
        with pytest.raises(OSError):
            scrape(name)
    assert "hrrd_build_info" in scrape("client")
    daemon.stop()
