"""What the records of all our events have in common, so that one ring can hold them all."""

from __future__ import annotations

import time

from hrrd.perf import RecordType, SampleType

# Every sample starts with these fields. With `sample_id_all`, every other record ends with them, less the IP.
COMMON_SAMPLE_TYPE = SampleType.IDENTIFIER | SampleType.IP | SampleType.TID | SampleType.TIME
COMMON_FIELDS = {"sample_id_all": 1, "use_clockid": 1, "clockid": time.CLOCK_MONOTONIC}
SIDE_BAND = {"task": 1, "comm": 1, "comm_exec": 1, "mmap": 1, "mmap2": 1}
"""The attr bits that ask for FORK, EXIT, COMM and MMAP2 records."""

SAMPLE = RecordType.SAMPLE.value
IP_BYTES = slice(16, 24)
SAMPLE_BODY = 40
"""The offset of a sample's first field after the common ones."""

RawRecord = tuple[int, int, int, bytes | memoryview]
"""A record that is not yet decoded: time, CPU, type, bytes. A large one is a view that ends with the drain."""
