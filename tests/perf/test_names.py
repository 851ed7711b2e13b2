import re
import subprocess

import pytest

from hrrd.errors import UsageError
from hrrd.perf import Attr, parse_event
from hrrd.perf.names import parse_event_variants, split_event_list
from tests.support import require_program


def add_pmu(root, name, **files):
    for path, text in files.items():
        file = root / "bus/event_source/devices" / name / path.replace("__", "/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{text}\n")


@pytest.fixture
def sys_root(tmp_path):
    add_pmu(
        tmp_path,
        "cpu",
        type=4,
        format__event="config:0-7,32-35",
        format__umask="config:8-15",
        format__edge="config:18",
        format__ldlat="config1:0-15",
        **{"events__mem-loads": "event=0xcd,umask=0x1,ldlat=3", "events__heat": "event=1,umask=?"},
        **{"events__heat.scale": "0.5", "events__heat.unit": "Joules"},
    )
    return tmp_path


@pytest.mark.parametrize(
    "name", ["task-clock", "cs", "faults:u", "cycles", "branch-misses:k", "LLC-load-misses", "dTLB-stores", "r1a8"]
)
def test_names_mean_what_they_mean_to_perf(name, sys_root, may_count_kernel):
    shown = subprocess.run([require_program("perf"), "stat", "-vv", "-e", name, "true"], capture_output=True, text=True)
    first = shown.stderr.split("perf_event_attr:")[1].split("-----")[0]
    theirs = {key: int(value, 0) for key, value in re.findall(r"^ +(\w+) +(0x\w+|\d+)", first, re.MULTILINE)}
    ours = parse_event(name, sys_root=sys_root).attr()
    assert (ours.type, ours.config) == (theirs.get("type", 0), theirs.get("config", 0) & 0xFFFFFFFF)
    assert ours.exclude_user == theirs.get("exclude_user", 0)


@pytest.mark.parametrize(
    ("name", "config", "config1"),
    [
        ("cpu/event=0x3c,umask=1,edge/", 0x4013C, 0),
        ("cpu/event=0x7ab/", 0x7_0000_00AB, 0),
        ("cpu/mem-loads/", 0x1CD, 3),
        ("cpu/mem-loads,ldlat=30/u", 0x1CD, 30),
        ("mem-loads", 0x1CD, 3),
        ("cpu/config=0x1000000000100001/", 0x1000000000100001, 0),
    ],
)
def test_terms_are_placed_by_the_formats(sys_root, name, config, config1):
    attr = parse_event(name, sys_root=sys_root).attr()
    assert (attr.type, attr.config, attr.config1) == (4, config, config1)


def test_scale_and_unit(sys_root):
    spec = parse_event("cpu/heat,umask=2/", sys_root=sys_root)
    assert (spec.scale, spec.unit, spec.attr().config) == (0.5, "Joules", 0x201)


def test_a_hybrid_cpu_has_an_event_for_each_kind_of_core(tmp_path):
    add_pmu(tmp_path, "cpu_core", type=4, cpus="0-3")
    add_pmu(tmp_path, "cpu_atom", type=10, cpus="4-5,8")
    variants = {spec.cpus: spec.attr().config for spec in parse_event_variants("instructions", tmp_path)}
    assert variants == {(0, 1, 2, 3): 4 << 32 | 1, (4, 5, 8): 10 << 32 | 1}
    assert parse_event("r3c", cpu=8, sys_root=tmp_path).type == 10
    assert len(parse_event_variants("task-clock", tmp_path)) == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("page-fualts", "did you mean page-faults"),
        ("gpu/busy/", "unknown PMU 'gpu'"),
        ("cpu/colour=1/", "no event or term 'colour'"),
        ("cpu/umask=256/", "at most 255"),
        ("cpu/heat/", "'umask' of PMU cpu needs a number"),
        ("cpu/event=1", "malformed"),
        ("cycles:x", "unknown modifier"),
    ],
)
def test_a_wrong_name_says_what_is_wrong(sys_root, name, message):
    with pytest.raises(UsageError, match=message):
        parse_event(name, sys_root=sys_root)


def test_commas_among_terms_do_not_split_a_list():
    assert split_event_list("cs, cpu/event=1,umask=2/u,cycles") == ["cs", "cpu/event=1,umask=2/u", "cycles"]


def test_a_misspelt_attribute_is_refused():
    with pytest.raises(TypeError, match="inhert"):
        Attr(inhert=1)
