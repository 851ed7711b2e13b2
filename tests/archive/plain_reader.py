"""A reader that follows docs/format.md and uses nothing of hrrd's, to show that the page is enough."""

import itertools
import json
import struct
import zlib

import zstandard


def records(data):
    assert data[:4] == b"EHRR"
    offset, sequence = 8, itertools.count()
    while offset < len(data):
        kind, number, last, zero, length, pad = struct.unpack_from("<HQQQIH", data, offset)
        record, offset = data[offset : offset + length], offset + length
        assert (number, zero, pad) == (next(sequence), 0, 0)
        if kind == 0xFFFF:
            assert record[32:] == struct.pack("<Q4s", number, b"HEOF") and offset == len(data)
            return
        tag, checksum, version, codec, size, first = struct.unpack_from("<4sIHHIQ", record, 32)
        assert (tag, checksum, version) == (b"hrrd", zlib.crc32(record[:32] + record[40:]), 1)
        body = zstandard.ZstdDecompressor().decompressobj().decompress(record[56:]) if codec else record[56:]
        assert len(body) == size
        yield kind, first, last, *parse(body)


def parse(body):
    at = 4 + int.from_bytes(body[:4], "little")
    document, tables = json.loads(body[4:at] or "{}"), {}
    while at < len(body):
        number, count, rows = struct.unpack_from("<BBI", body, at)
        at, columns = at + 6, []
        for _ in range(count):
            planes = body[at + 1 : at + 1 + body[at] * rows]
            columns.append([int.from_bytes(planes[row::rows], "little") for row in range(rows)])
            at += 1 + len(planes)
        tables[number] = list(zip(*columns, strict=True))
    return document, tables


def read_segment(data, found):
    known = {key: {} for key in ("threads", "series", "modules", "functions", 16, 17, 18)}
    everything = list(records(data))
    for kind, _, _, document, tables in everything:
        if kind == 0xE000:
            found["head"] = document
        elif kind == 0xE001:
            for key, rows in (document | tables).items():
                known[key].update({row[0]: row[1:] for row in rows})
        elif kind == 0xE003:
            found["notes"] += document["notes"]

    def stack(value):
        node, frames = value // 8, []
        while node:
            back, frame = known[18][node]
            module, offset = known[16][frame]
            name = known["functions"][known[17][frame][0]][2] if frame in known[17] else None
            frames.append([name, known["modules"][module][0], offset])
            node -= back
        return frames

    def tid(thread):
        return known["threads"][thread][0]

    names = [counter["name"] for counter in found["head"]["counters"]]
    for _, first, last, _, tables in (record for record in everything if record[0] == 0xE002):
        for number in tables.keys() & {1, 2, 3, 6, 7, 8}:
            time = first
            for at, (step, *row) in enumerate(tables[number]):
                time += step
                assert time <= last
                counters = (
                    dict(zip(names, tables[number + 3][at], strict=True)) if number < 3 and number + 3 in tables else {}
                )
                if number in (1, 7):
                    sample = [time, tid(row[0]), row[2], stack(row[1]), row[1] % 8, counters]
                    found["samples" if number == 1 else "python_samples"].append(sample)
                elif number == 2:
                    found["counts"].append([time, row[0], tid(row[1]), counters])
                elif number == 3:
                    found["readings"].append([known["series"][row[1]], time, row[0], row[2]])
                elif number == 6:
                    found["waits"].append([time, row[0], tid(row[1]), row[3], bool(row[4]), stack(row[2])])
                else:
                    found["snapshots"].append([time, row[0], tid(row[1]), *row[3:], stack(row[2])])


def read_process(folder):
    found = {key: [] for key in ("samples", "python_samples", "counts", "readings", "waits", "snapshots", "notes")}
    sealed = sorted(folder.glob("segments/*.bin"), key=lambda path: int(path.name.split("_")[0]))
    for path in [*sealed, folder / "events.bin"]:
        read_segment(path.read_bytes(), found)
    found["readings"].sort()
    return found
