"""HRR's records are counted by kind, and a copy has a size only where its record tells one."""

import struct
import zipfile

import pytest

from tests.archive import fake_hrr
from tests.archive.helpers import command
from tests.support import report

SECRET = 0x5EC2E75EC2E75EC2


@pytest.fixture
def hrr(base):
    capture = fake_hrr.Capture(base, 4242, "\n")
    for api_id, layout, *arguments in [
        (402, "QQQ", 1, 2, 4096),
        (260, "QQQQQQ", 1, 999, 2, 999, 64, 3),
        (264, "QQQQQQQ", 1, 7, 7, 2, 999, 32, 3),
        (283, "QiQiQ", 1, 0, 2, 1, 512),
        (266, "Q", SECRET),
        (412, ""),
        (166, "QQ", SECRET, SECRET),
        (211, "QQQ", SECRET, SECRET, SECRET),
        (80, ""),
        (549, ""),
    ]:
        capture.record(api_id, 1000, struct.pack(f"<i{layout}Q", 0, *arguments, SECRET))
    capture.close(2000)
    return base


def test_each_family_has_its_names_and_sizes_in_a_pack_too(hrr, tmp_path):
    assert command("archive", "pack", hrr, "-o", tmp_path / "packed").code == 0
    with zipfile.ZipFile(tmp_path / "packed") as packed:
        assert struct.pack("<Q", SECRET) not in packed.read("pid-4242/events.bin")
    for path in (hrr, tmp_path / "packed"):
        hip = report(path)["processes"][0]["hip"]
        assert {row["api"]: (row["bytes"], row["unsized"]) for row in hip["copies"]} == {
            "hipMemcpyAsync_spt": (4096, 0),
            "hipMemcpy2D": (192, 0),
            "hipMemcpy2DToArray": (96, 0),
            "hipMemcpyPeerAsync": (512, 0),
            "hipMemcpy3D": (0, 1),
        }
        assert [row["kernel"] for row in hip["launches"]] == ["[graph]", "[unnamed]"]
        assert [row["api"] for row in hip["synchronisations"]] == ["hipStreamSynchronize_spt"]
        assert [row["api"] for row in hip["other"]] == ["hipEventQuery", "HIP API 549"]


def test_an_unknown_size_is_not_zero(hrr):
    assert "hipMemcpy3D, size unknown" in command("report", hrr).out
