from collections import Counter

from hrrd.gpu import EngineGroup, Usage
from hrrd.gpu.derived import EngineLayout, UnattributedBusy
from hrrd.gpu.engines import INTEL_CLASSES, Engine, handles_of
from hrrd.gpu.processes.clients import Client, ClientEngine
from hrrd.records import Reading

GPU = "0000:03:00.0"
NAMES = "rcs0 bcs0 vcs0 vcs1 vecs0 vecs1 ccs0 ccs1 ccs2 ccs3"
ENGINES = [Engine(name, INTEL_CLASSES[name[:-1]]) for name in NAMES.split()]
LAYOUT = EngineLayout(GPU, ENGINES)


def by_engine(time_ns=100, **busy):
    values = dict.fromkeys(LAYOUT.busy, 0) | busy
    return {
        name: [Reading(time_ns, 100, LAYOUT.busy[name], value)] for name, value in values.items() if value is not None
    }


def groups(readings):
    return {
        tuple(v for _, v in r.series.labels[1:]): r.value
        for r in EngineLayout(GPU, ENGINES).group_readings(readings, ())
    }


def test_a_ten_engine_card_has_level_zeros_handles_and_the_codec_ones():
    assert Counter(handle.group.value for handle in handles_of(ENGINES)) == {
        **dict.fromkeys((0, 1, 2, 3, 12), 1),
        4: 4,
        5: 1,
        6: 2,
        7: 2,
        8: 1,
        9: 2,
        14: 2,
    }
    assert sorted(EngineGroup) == list(range(15))


def test_a_class_that_the_card_lacks_has_no_aggregate():
    assert EngineGroup.COMPUTE_ALL not in {handle.group for handle in handles_of(ENGINES[:5])}


def test_each_tile_has_aggregates_of_its_own():
    engines = [Engine("ccs0-gt0", "compute", 0, 0), Engine("ccs0-gt1", "compute", 1, 1)]
    compute = {h.tile: h.engines for h in handles_of(engines) if h.group == EngineGroup.COMPUTE_ALL}
    assert compute == {None: ("ccs0-gt0", "ccs0-gt1"), 0: ("ccs0-gt0",), 1: ("ccs0-gt1",)}


def test_an_aggregate_is_its_busiest_engine():
    active = groups(by_engine(ccs2=100, vcs1=30, vecs0=45))
    assert [active[name,] for name in ("ALL", "COMPUTE_ALL", "MEDIA_ALL", "COPY_ALL")] == [100, 100, 45, 0]
    assert active["MEDIA_DECODE_SINGLE", "vcs1"] == active["MEDIA_ENCODE_SINGLE", "vcs1"] == 30


def test_a_group_with_no_measured_engine_has_no_reading():
    active = groups(by_engine(rcs0=None, bcs0=10))
    assert ("RENDER_ALL",) not in active and active["ALL",] == 10


def test_the_remainder_is_what_no_client_explains():
    remainder = UnattributedBusy(GPU)

    def step(time_ns, engines_ns, client_ns):
        used = ClientEngine("video", 2, Usage(), Usage(client_ns, 100))
        remainder.add(ENGINES, by_engine(time_ns, vcs0=engines_ns, rcs0=None), [Client(1, 1, {"video": used}, {})])
        return {dict(reading.series.labels)["engine_class"]: reading.value for reading in remainder.take()}

    assert step(100, 80, 30) == {"copy": 0, "video": 50, "video-enhance": 0, "compute": 0}
    # The client was read a little later than its engine, and then a little earlier.
    assert [step(200, 50, 55)["video"], step(300, 50, 45)["video"]] == [0, 0]


def test_time_that_comes_in_lumps_is_not_left_over_again_and_again():
    remainder, second_ns, left_over = UnattributedBusy(GPU), 10**9, []
    for second in range(1, 9):
        engine = {name: [Reading(second * second_ns, second_ns, LAYOUT.busy[name], second_ns)] for name in ["rcs0"]}
        used = ClientEngine("render", 1, Usage(), Usage(2 * second_ns * (second % 2 == 0), second_ns // 10))
        remainder.add(ENGINES, engine, [Client(1, 1, {"render": used}, {})])
        left_over += [reading.value for reading in remainder.take()]
    assert left_over == [second_ns] + [0] * 7
