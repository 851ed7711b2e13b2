"""Collects every name that a program can rely on, from the product itself, as lines of "KIND: NAME"."""

import argparse
import dataclasses
import enum
import importlib
import inspect
import json
import os
import re
from importlib import metadata

from prometheus_client import CollectorRegistry, generate_latest

from hrrd.archive.files.folder import Folder
from hrrd.archive.files.iket_results import write_verdict
from hrrd.cli import COMMANDS
from hrrd.config.options import SERVE
from hrrd.daemon.metrics.gpu import GpuCollector
from hrrd.gpu import Gpu
from hrrd.gpu.devices import find_devices
from hrrd.gpu.snapshot import Total
from hrrd.gpu_series import QUANTITIES
from hrrd.records import Counts, Note, SourceStatus, Thread, gap
from tests.answers.jobs import write_rank
from tests.archive import fake_hrr, synthetic
from tests.archive.helpers import command
from tests.archive.synthetic import SECOND, START_NS
from tests.gpu.test_commands import add_laptop
from tests.gpu.trees import Host
from tests.support import wait_for

# The keys of these objects are data, such as the names of counters and labels.
_MAPPINGS = {"labels", "counters", "total_counters", "absent_counters", "unnamed_modules", "memory_bytes", "evidence"}
# Whether a series has these depends on where the tests run.
_VARYING_LABELS = {"unit", "container", "pod", "pod_uid", "namespace", "slurm_job", "rank", "local_rank"}
_VARYING_LABELS |= {"world_size", "rank_guess", "slurm_sluid"}


def flags():
    def of_parser(words, parser):
        yield f"flag: {words}"
        for action in parser._actions:
            yield from (f"flag: {words} {flag}" for flag in action.option_strings)
            if isinstance(action.choices, dict) and not action.option_strings:
                for name, subparser in action.choices.items():
                    yield from of_parser(f"{words} {name}", subparser)
            else:
                yield from (f"flag: {words} {action.option_strings[-1]} {choice}" for choice in action.choices or ())

    for name in COMMANDS:
        importlib.import_module(f"hrrd.cli.{name}").add_arguments(parser := argparse.ArgumentParser())
        yield from of_parser(name, parser)


def settings():
    yield from (f"setting: {option.name}" for option in SERVE)
    yield from (f"setting: extra {extra}" for extra in metadata.metadata("hrrd").get_all("Provides-Extra"))


def python_names():
    for module in map(importlib.import_module, ("hrrd.archive", "hrrd.errors", "hrrd.gpu", "hrrd.perf")):
        for name in getattr(module, "__all__", [name for name in vars(module) if name.endswith("Error")]):
            yield from _members(f"python: {module.__name__}.{name}", getattr(module, name))


def _members(path, thing):
    yield path
    if inspect.isfunction(thing):
        for position, (name, parameter) in enumerate(inspect.signature(thing).parameters.items()):
            if name not in ("self", "cls"):
                is_positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
                yield f"{path}({name} at {position})" if is_positional else f"{path}({name}=)"
    elif isinstance(thing, enum.EnumMeta):
        yield from (f"{path}.{name}" for name in thing.__members__)
    elif inspect.isclass(thing):
        fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        yield from (f"{path}.{name}" for name in fields if not name.startswith("_"))
        for owner in (owner for owner in thing.__mro__ if owner.__module__.startswith("hrrd.")):
            for name, member in vars(owner).items():
                # Archives and their processes are only ever made by open_archive.
                if not name.startswith("_") or (name == "__init__" and "hrrd.archive" not in path):
                    yield from _members(f"{path}.{name}", getattr(member, "__func__", member))


def metrics(daemon, pid, folder):
    """`daemon` captures the process `pid`, which has a counter beyond the usual ones."""
    wait_for(lambda: daemon.series("hrrd_process_resident_bytes", pid=pid), "the process's series")
    wait_for(lambda: daemon.series("hrrd_archive_size_bytes"), "the archive's size")
    host = Host(folder)
    host.add_card("0000:03:00.0", "xe")

    class EveryQuantity:
        def snapshot(self):
            totals = {quantity.series("0000:03:00.0"): Total(1, 1) for quantity in QUANTITIES}
            return [Gpu(find_devices(host.sys)[0], None, totals=totals)]

    registry = CollectorRegistry()
    registry.register(GpuCollector(EveryQuantity(), {}.get))
    text = daemon.get("/metrics") + generate_latest(registry).decode()
    yield from (f"metric: {name} {kind}" for name, kind in re.findall(r"^# TYPE (\w+) (\w+)", text, re.MULTILINE))
    for name, labels in re.findall(r"^(\w+)\{(.*)\}", text, re.MULTILINE):
        keys = set(re.findall(r'(\w+)="(?:[^"\\]|\\.)*"', labels)) - _VARYING_LABELS
        yield from (f"metric: {name} {{{key}}}" for key in keys)
    yield from _keys("metric: /healthz ", json.loads(daemon.get("/healthz")))


def json_keys(folder):
    ranks, eventful, host = folder / "ranks", write_eventful(folder / "eventful"), Host(folder)
    for rank, idle_tenths in enumerate((1, 5)):
        write_rank(ranks, rank=rank, idle_tenths=idle_tenths)
    add_laptop(host)
    runs = {
        "report": ["report", eventful],
        "report --gpu-idle": ["report", ranks, "--gpu-idle"],
        "archive ls": ["archive", "ls", eventful],
        "diff": ["diff", ranks, "--a-rank", 0, "--b-rank", 1, "--comm", "loader", "--fail-above", 1],
        "engines": ["engines", "--count", 1, "--interval", 0.05, "--proc-root", host.proc, "--sys-root", host.sys],
        "doctor": ["doctor", "--sys-root", host.sys],
    }
    for name, arguments in runs.items():
        yield from _keys(f"json: {name} ", json.loads(command(*arguments, "--json").out))


def write_eventful(base):
    """An archive with something of everything that a report can show."""
    batches = list(synthetic.busy(20, everything=True))
    batches[1].counts.append(Counts(START_NS + 2 * SECOND, SECOND, Thread(0, "child"), 0, 0, (5, 5, 5)))
    batches[1].notes += [
        gap(START_NS, START_NS + SECOND, "a ring overflowed", 3),
        Note(START_NS + SECOND, "rollup", {"comm": "child", "count": 2}),
        Note(START_NS + SECOND, "source", SourceStatus("waits", "failed", "why")._asdict()),
    ]
    with synthetic.writing(base) as writer:
        for batch in batches:
            writer.add(batch)
        writer.finish(Note(START_NS + 20 * SECOND, "end", {"reason": "exited", "signal": 9, "oom_kill": True}))
    with Folder.open(os.fspath(base / "pid-4242")) as process_folder:
        write_verdict(process_folder, "kernel", 1, [(16, "why")], {})
    hrr = fake_hrr.Capture(base, 7, "boot-1 100\n")
    hrr.copy(START_NS, 4096)
    hrr.launch(START_NS, b"vecAdd")
    hrr.synchronise(START_NS)
    hrr.record(1, START_NS, bytes(4))
    hrr.close(START_NS)
    return base


def _keys(path, value):
    if isinstance(value, list):
        for item in value:
            yield from _keys(f"{path}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key not in _MAPPINGS:
                yield from _keys(f"{path}.{key}", item)
