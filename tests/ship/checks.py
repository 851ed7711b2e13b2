"""What every way of running hrrd is checked with."""

from prometheus_client.parser import text_string_to_metric_families

from hrrd.host.privileges import Capability
from hrrd.host.procfs import parse_status

PERFMON = {Capability.PERFMON}
ALL_USERS = {Capability.PERFMON, Capability.SYS_PTRACE, Capability.DAC_READ_SEARCH}
# With the base's own interpreter, since hrrd's network is not the tests'.
FETCH = ["/usr/bin/python3", "-c", "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())"]
METRICS = "http://127.0.0.1:9713/metrics"
PYTHON_JOB = "import time\ndef hot():\n while sum(range(50_000)): time.sleep(0.002)\nhot()"


def capabilities(status, which="CapEff"):
    bits = int(parse_status(status)[which], 16)
    return {number for number in range(64) if bits >> number & 1}


def series(scrape, name, **labels):
    samples = (sample for family in text_string_to_metric_families(scrape) for sample in family.samples)
    return [s for s in samples if s.name == name and all(s.labels.get(k) == str(v) for k, v in labels.items())]


def samples_in(report, comm, function):
    functions = (f for process in report["processes"] if process["comm"] == comm for f in process["functions"])
    return sum(f["total_samples"] for f in functions if f["name"] == function)
