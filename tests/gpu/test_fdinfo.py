from hypothesis import given, settings
from hypothesis import strategies as st

from hrrd.gpu.processes.fdinfo import MAX_NAMES, EngineTime, parse_fdinfo
from tests.gpu.trees import fdinfo


def test_i915_keys_with_overlapping_prefixes_and_changing_units():
    info = parse_fdinfo(
        "pos:    0\ndrm-pdev:   0000:04:00.0\ndrm-driver:\ti915\ndrm-client-id:  12\n"
        "drm-engine-capacity-video-enhance:\t2\ndrm-engine-video-enhance:\t55 ns\ndrm-engine-render: 9 ns\n"
        "drm-total-stolen-local0:\t3 MiB\ndrm-resident-stolen-local0:\t12 KiB\ndrm-shared-stolen-local0:\t100\n"
    )
    assert info[:3] == ("i915", "0000:04:00.0", 12)
    assert info.engines == {"video-enhance": EngineTime(2, 55, None, None), "render": EngineTime(1, 9, None, None)}
    assert info.memory == {"stolen-local0": {"total": 3 << 20, "resident": 12 << 10, "shared": 100}}


def test_xe_total_cycles_is_no_memory_region():
    info = parse_fdinfo(fdinfo("0000:03:00.0", 1, "xe", cycles_ccs=5, total_cycles_ccs=80, engine_capacity_ccs=4))
    assert (info.engines, info.memory) == ({"ccs": EngineTime(4, None, 5, 80)}, {})


def test_amdgpus_two_names_for_resident_memory_are_not_added():
    info = parse_fdinfo(fdinfo("0000:08:00.0", 1, "amdgpu", memory_vram="8 KiB", resident_vram="8 KiB", memory_gtt=0))
    assert info.memory == {"vram": {"resident": 8192}, "gtt": {"resident": 0}}


def test_only_the_driver_is_mandatory():
    assert parse_fdinfo("drm-driver: v3d\n") == ("v3d", None, None, {}, {})
    assert parse_fdinfo("pos:\t0\nname: drm-driver: x\n") is None


def test_senseless_lines_are_skipped():
    keys = {
        "engine_a": "-1 ns",
        "engine_b": "1.5 ns",
        "engine_c": "3 ms",
        "engine_d": "9" * 5000,
        "total_e": "1 parsec",
    }
    info = parse_fdinfo(
        fdinfo("x", "none", **keys, cycles_f=1, engine_capacity_g=2, engine_h="4 ns", engine_capacity_h=0)
    )
    assert (info.client_id, info.engines, info.memory) == (None, {"h": EngineTime(1, 4, None, None)}, {})


def test_the_number_of_names_is_bounded():
    info = parse_fdinfo(fdinfo("x", 1, **{f"{kind}_n{i}": 1 for i in range(500) for kind in ("engine", "total")}))
    assert len(info.engines) == len(info.memory) == MAX_NAMES


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(["engine-", "engine-capacity-", "total-", "client-id"]), st.text(), st.text()))
)
def test_any_text_parses_to_sane_numbers(lines):
    info = parse_fdinfo("drm-driver: x\n" + "\n".join(f"drm-{kind}{name}:{value}" for kind, name, value in lines))
    assert all(engine.capacity >= 1 and engine.busy_ns >= 0 for engine in info.engines.values())
    assert all(size >= 0 for kinds in info.memory.values() for size in kinds.values())
