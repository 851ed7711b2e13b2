"""The daemon keeps a job together while its launcher's labels change."""

from types import SimpleNamespace

from hrrd.daemon.incidents.watcher import IncidentWatcher
from hrrd.records import Note
from tests.archive import synthetic
from tests.fakes.system import SECOND, FakeClock


class Member:
    def __init__(self, pid, parent=None):
        self.pid, self.parent = pid, parent


def test_a_death_is_examined_with_the_whole_job_although_its_launcher_learns_its_job_later():
    clock, requests = FakeClock(), []
    watcher = IncidentWatcher(clock, "archive", lambda request: requests.append(request) or SimpleNamespace())
    agent = Member(10)
    dying, other = Member(11, agent), Member(12, agent)
    for process, labels in ((agent, {}), (dying, {"rank": "0"}), (other, {"rank": "1"})):
        watcher.describe(process, synthetic.process(process.pid, labels=labels), is_alive=True)
    watcher.end(dying, Note(clock.ns, "end", {"reason": "exited", "exit_code": 1}))
    watcher.describe(agent, synthetic.process(agent.pid, labels={"job": "a"}), is_alive=True)
    clock.ns += 10 * SECOND
    watcher.flush()
    assert [sorted(request.pids) for request in requests] == [[10, 11, 12]]
