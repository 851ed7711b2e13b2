"""A real Prometheus, and the shipped dashboard's queries."""

import json
import re
import urllib.parse
import urllib.request

from tests.support import ROOT, require_program, wait_for


class Prometheus:
    def __init__(self, spawn, folder, daemon_url, rules=None, interval="1s"):
        job = {"job_name": "hrrd", "static_configs": [{"targets": [daemon_url.partition("//")[2]]}]}
        config = {"global": {"scrape_interval": interval, "evaluation_interval": interval}, "scrape_configs": [job]}
        config["rule_files"] = [str(rules)] if rules else []
        (folder / "prometheus.yaml").write_text(json.dumps(config))
        with (log := folder / "prometheus.log").open("w") as file:
            flags = [f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/tsdb"]
            spawn(require_program("prometheus"), *flags, "--web.listen-address=127.0.0.1:0", stderr=file)
        wait_for(lambda: "ready to receive" in log.read_text(), "Prometheus", 120)
        self._address = re.search(r'Listening on".* address=(\S+)', log.read_text())[1]

    def query(self, text):
        """The values of an instant query. One that Prometheus refuses raises an error."""
        url = f"http://{self._address}/api/v1/query?{urllib.parse.urlencode({'query': text})}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as reply:
            return [float(row["value"][1]) for row in json.load(reply)["data"]["result"]]


def dashboard_queries():
    panels = json.loads((ROOT / "monitoring/dashboard.json").read_text())["panels"]
    queries = (target["expr"] for panel in panels for target in panel.get("targets", ()))
    return [query.replace("$instance", ".*").replace("$__rate_interval", "1m") for query in queries]
