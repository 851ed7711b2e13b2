"""Each export, read by the tool that it is for."""

import gzip
import os
import re
import subprocess

import duckdb
import pytest
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

from hrrd.records import Batch, Module, StackSample, Thread, Wait
from tests.answers.jobs import HOSTILE
from tests.archive import synthetic
from tests.archive.helpers import command
from tests.push.stores import archive_totals
from tests.push.wire import Pprof
from tests.running import record
from tests.support import HRRD, ROOT, report, require_program


@pytest.fixture(scope="module")
def real(tmp_path_factory, workload):
    folder = tmp_path_factory.mktemp("real")
    record(folder, "--off-cpu", "-F", 499, "--", "sh", "-c", f"{workload} threads 30; {workload} shares 200")
    return folder / "out"


@pytest.fixture(params=["real", "job", "hostile"])
def archive(request):
    return request.getfixturevalue(request.param)


def export(archive, path, *flags):
    assert command("export", archive, "-o", path, *flags).code == 0
    return path


def totals(archive):
    """The samples, and the CPU time that they stand for."""
    functions = [function for process in report(archive)["processes"] for function in process["functions"]]
    return sum(f["self_samples"] for f in functions), sum(f["counters"]["task-clock"] for f in functions)


def test_folded(archive, tmp_path):
    lines = export(archive, tmp_path / "a.folded").read_text().split("\n")[:-1]
    assert sum(int(re.fullmatch(r"[^\0-\x1f]+ ([0-9]+)", line)[1]) for line in lines) == totals(archive)[0]
    assert not any("semi;" in line for line in lines)


def test_pprof(archive, tmp_path):
    def pprof(*flags):
        words = [require_program("go"), "tool", "pprof", "-symbolize=none", *flags, profile]
        return subprocess.run(words, capture_output=True, check=True, text=True).stdout

    profile, (samples, cpu_ns) = export(archive, tmp_path / "a.pprof"), totals(archive)
    assert f"of {samples} total" in pprof("-top", "-sample_index=samples")
    assert f"of {cpu_ns}ns total" in pprof("-top", "-unit=ns")
    assert f"of {cpu_ns}ns total" in pprof("-top", "-unit=ns", "-sample_index=task-clock")
    assert all(f"Type: {name}" in pprof("-top", f"-sample_index={name}") for name in ("page-faults", "off-cpu"))
    raw = pprof("-raw")
    assert "page-faults/count" in raw and "pid:[" in raw and re.search(r" [0-9a-f]{40} ", raw)


def test_pprof_keeps_the_rules_of_parca_and_with_a_stores_weight_those_of_pyroscope(archive, tmp_path):
    def read(*flags):
        (
            profile := Pprof(gzip.decompress(export(archive, tmp_path / "a.pprof", *flags).read_bytes()))
        ).check_for_parca()
        return profile

    assert read().types[-1] == ("task-clock", "nanoseconds") and read().period_types == [("cpu", "nanoseconds")]
    for name, total_ns in zip(("cpu", "off_cpu"), archive_totals(archive), strict=True):
        (profile := read("--weight", name)).check_for_pyroscope()
        assert profile.types == [(name, "nanoseconds")] and profile.stacks().total() == total_ns


def test_pprof_shows_cpu_time_first_although_the_first_process_only_waited(tmp_path):
    waiting, working, stack = Batch(), Batch(), synthetic.Stacks()("main")
    waiting.waits.append(Wait(synthetic.START_NS + 900, 800, Thread(1, "sh"), stack, 800, False))
    working.samples.append(StackSample(synthetic.START_NS + 900, Thread(2, "work"), stack, 500, (500, 0, 0)))
    synthetic.write(tmp_path / "out", [waiting], synthetic.process(1, "sh"))
    synthetic.write(tmp_path / "out", [working], synthetic.process(2, "work"))
    words = [require_program("go"), "tool", "pprof", "-symbolize=none", "-top", "-unit=ns"]
    shown = subprocess.check_output([*words, export(tmp_path / "out", tmp_path / "a.pprof")], text=True)
    assert "Type: task-clock" in shown and "of 500ns total" in shown


def test_perfetto(archive, tmp_path):
    packets = Trace.FromString(export(archive, tmp_path / "a.pftrace").read_bytes()).packet
    stacks = {(p.trusted_packet_sequence_id, s.iid) for p in packets for s in p.interned_data.callstacks}
    samples = [p for p in packets if p.HasField("perf_sample")]
    assert len(samples) == totals(archive)[0]
    assert all((p.trusted_packet_sequence_id, p.perf_sample.callstack_iid) in stacks for p in samples)
    tracks = {p.track_descriptor.uuid: p.track_descriptor for p in packets if p.HasField("track_descriptor")}
    used = [tracks[p.track_event.track_uuid] for p in packets if p.HasField("track_event")]
    assert any(track.HasField("counter") for track in used)


@pytest.mark.parametrize(("stored", "raw"), [("ab01", b"\xab\x01"), ("not hex", b""), (None, b"")])
def test_perfetto_gets_build_ids_as_bytes(tmp_path, stored, raw):
    stack = synthetic.Stacks(Module("/bin/app", stored))("main")
    synthetic.write(tmp_path / "out", [Batch([StackSample(synthetic.START_NS, Thread(1, "app"), stack, 1, ())])])
    packets = Trace.FromString(export(tmp_path / "out", tmp_path / "a.pftrace").read_bytes()).packet
    assert [found.str for packet in packets for found in packet.interned_data.build_ids][-1] == raw


def test_perfetto_has_gpu_tracks(job, tmp_path):
    packets = Trace.FromString(export(job, tmp_path / "a.pftrace").read_bytes()).packet
    assert any("ccs0" in packet.track_descriptor.name for packet in packets)


def test_parquet(archive, tmp_path):
    export(archive, tmp_path / "fleet", "--format", "parquet", "--host", "a")
    export(archive, tmp_path / "fleet", "--format", "parquet", "--host", "a")  # again, which must add nothing
    query = f"select count(*), sum(weight), any_value(host) from '{tmp_path}/fleet/samples/*/*/*.parquet'"
    assert duckdb.sql(query).fetchall() == [(*totals(archive), "a")]
    query = f"select sum(value) from '{tmp_path}/fleet/counters/*/*/*.parquet' where counter = 'page-faults'"
    assert duckdb.sql(query).fetchall() == [(sum(p["counters"]["page-faults"] for p in report(archive)["processes"]),)]


def test_python_frames_are_in_every_format(in_python, tmp_path):
    words = [require_program("go"), "tool", "pprof", "-symbolize=none", "-top", "-lines", "-cum"]
    shown = subprocess.check_output([*words, export(in_python, tmp_path / "a.pprof")], text=True)
    assert re.search(r" squeeze \S+/pack.py:4$", shown, re.MULTILINE)
    packets = Trace.FromString(export(in_python, tmp_path / "a.pftrace").read_bytes()).packet
    assert any(name.str == b"squeeze" for packet in packets for name in packet.interned_data.function_names)
    export(in_python, tmp_path / "fleet", "--format", "parquet")
    for table, innermost in (("samples", "!="), ("python_samples", "=")):
        rows = f"'{tmp_path}/fleet/{table}/*/*/*.parquet' where list_contains(stack, 'squeeze')"
        assert duckdb.sql(f"select avg((function {innermost} 'squeeze')::int) from {rows}").fetchall()[0][0] > 0.8


def test_the_manuals_queries_have_answers(job, tmp_path, monkeypatch):
    export(job, tmp_path / "fleet", "--format", "parquet")
    monkeypatch.chdir(tmp_path)
    queries = re.search(r"```sql\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)[1].split(";")[:-1]
    assert len(queries) >= 3 and all(duckdb.sql(query).fetchall() for query in queries)


def test_hostile_names_stay_text_in_sql(hostile, tmp_path):
    path = export(hostile, tmp_path / "a.parquet")
    names = [row[0] for row in duckdb.sql(f"select distinct function from '{path}'").fetchall()]
    assert len(names) == len(HOSTILE) + 1 and all(name.isprintable() for name in names)


@pytest.mark.parametrize("words", ["report --json", "export --format folded", "export --format perfetto"])
def test_a_closed_pipe_is_no_error_message(tmp_path, words):
    synthetic.write(tmp_path, synthetic.busy(20, 999, stacks=4000))
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*HRRD, *words.split(), tmp_path], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
