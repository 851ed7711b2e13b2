import re
import subprocess

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from pytest import approx

from hrrd.daemon.metrics.gpu import GpuCollector
from hrrd.gpu import Gpu
from hrrd.gpu.devices import find_devices
from hrrd.gpu.snapshot import Total
from hrrd.gpu_series import DETAILS, QUANTITIES
from tests.gpu.nvml import H100, require_no_real_driver
from tests.gpu.trees import fdinfo
from tests.prometheus import Prometheus, dashboard_queries
from tests.support import ROOT, hrrd, require_program, wait_for

GPU = "0000:03:00.0"
COMM = 'a "b"\\\n;'


def scrape(monitor):
    registry = CollectorRegistry()
    registry.register(GpuCollector(monitor, {5: COMM}.get))
    return generate_latest(registry).decode()


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def test_device_and_process_series(host, start_monitor):
    host.add_card(GPU, "amdgpu", {"device/gpu_busy_percent": 40, "device/hwmon/hwmon0/freq1_input": 1_500_000_000})
    for pid in (5, 6):
        host.set_fd(pid, 3, fdinfo(GPU, pid, "amdgpu", engine_gfx="0 ns", resident_vram="2 MiB"))
    monitor = start_monitor(5, 6)
    host.set_fd(5, 3, fdinfo(GPU, 5, "amdgpu", engine_gfx="250 ns", resident_vram="2 MiB"))
    monitor.flush(10)
    scraped = samples(scrape(monitor))
    by_name = {sample.name.removeprefix("hrrd_gpu_"): sample for sample in scraped}

    assert len(by_name) == len(scraped), "pid 6 has no name, so it has no series"
    assert all(sample.labels["pci_bdf"] == GPU for sample in scraped)
    assert by_name["engine_busy_seconds_total"].labels == {"pci_bdf": GPU, "engine": "gpu"}
    active, observed = (by_name[f"group_{kind}_seconds_total"].value for kind in ("active", "observed"))
    assert active / observed == approx(0.4, abs=0.001)
    assert by_name["frequency_hertz"].value == 1.5e9
    process = by_name["process_busy_seconds_total"]
    assert process.labels == {"pci_bdf": GPU, "engine_class": "gfx", "capacity": "1", "pid": "5", "comm": COMM}
    assert process.value == approx(250e-9)
    assert by_name["process_memory_bytes"].value == 2 << 20

    monitor.unwatch(5)
    assert "hrrd_gpu_process" not in scrape(monitor)


def test_a_host_without_a_gpu_has_no_series(start_monitor):
    assert scrape(start_monitor()) == ""


def test_every_metric_passes_promtool_and_is_documented(host):
    class EveryQuantity:
        def snapshot(self):
            totals = {quantity.series(GPU): Total(1, 1) for quantity in QUANTITIES}
            return [Gpu(find_devices(host.sys)[0], None, totals=totals)]

    host.add_card(GPU, "xe")
    text = scrape(EveryQuantity())
    manual = (ROOT / "docs/gpu.md").read_text()
    names = [sample.name for sample in samples(text)] + [quantity.name for quantity in QUANTITIES]
    assert [name for name in names if f"`{name}`" not in manual] == []
    checked = subprocess.run(
        [require_program("promtool"), "check", "metrics"], input=text, text=True, capture_output=True
    )
    assert (checked.returncode, checked.stderr) == (0, "")


def test_the_dashboard_has_every_detail():
    queries = " ".join(dashboard_queries())
    assert [quantity.name for quantity in DETAILS.values() if f"{quantity.metric}{{" not in queries] == []


@pytest.mark.slow
def test_an_h100_reaches_prometheus_top_and_the_archive(nvidia, serve, named, spawn, tmp_path):
    require_no_real_driver()
    target = named("forever", 9000)
    nvidia.set(**H100)
    nvidia.add_process(target.pid)
    nvidia.run_kernel(target.pid)
    daemon = serve("--pid", target.pid, env=nvidia.environment)
    prometheus = Prometheus(spawn, tmp_path, daemon.url)
    wait_for(lambda: prometheus.query('count_over_time(hrrd_gpu_errors_total{kind="ecc"}[1m]) > 2'), "three scrapes")
    nvidia.raise_xid(31)
    wait_for(lambda: prometheus.query("count_over_time(hrrd_gpu_xid_errors_total[1m]) > 1"), "the XID")
    unanswered = [query for query in dashboard_queries() if "hrrd_gpu_" in query and not prometheus.query(query)]
    assert [query[:19] for query in unanswered] == ["hrrd_gpu_pcie_width", "hrrd_gpu_pcie_speed"], "those are sysfs's"
    subprocess.run([require_program("promtool"), "check", "metrics"], input=daemon.get(), text=True, check=True)

    screen = hrrd("top", "--url", daemon.url, "--count", 1).stdout
    assert re.search(r"nvidia .* [0-9]+% +5.0 GiB +70 C +[0-9]+ W", screen) and "XID errors: xid 31 1" in screen, screen
    details = hrrd("top", "--url", daemon.url, "--count", 1, "--details").stdout
    daemon.stop()
    for text in (details, hrrd("report", daemon.out, "--details").stdout):
        assert [quantity.title for quantity in DETAILS.values() if quantity.title not in text] == [
            "PCIe speed",
            "PCIe width",
        ]
