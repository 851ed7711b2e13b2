"""Archives that no writer of ours makes, with correct checksums."""

import json
import struct
import zipfile
from array import array

import zstandard

from hrrd.archive.format import framing
from hrrd.archive.format.body import MAX_ID, MAX_SEGMENT_BYTES, Load, Table, pack, unpack
from hrrd.archive.format.framing import Kind, Packet
from hrrd.archive.format.head import Head
from tests.archive import synthetic

HEAD_JSON = Head(synthetic.process(), synthetic.CAPTURE, 0).to_json()


def record(kind, document=None, tables=None):
    return pack(kind, (1, 1), Load(), document, tables)


HEAD = record(Kind.HEAD, HEAD_JSON)


def stored(kind, raw):
    return Packet(kind, 1, 1, 0, len(raw), raw)


def with_json(kind, text):
    return stored(kind, struct.pack("<I", len(text)) + text)


def file_of(*packets):
    return framing.whole_file([HEAD, *packets])


def bomb(claimed):
    compressor = zstandard.ZstdCompressor(level=1).compressobj()
    payload = b"".join([compressor.compress(bytes(1 << 20)) for _ in range(512)]) + compressor.flush()
    return file_of(Packet(Kind.DATA, 1, 1, 1, claimed, payload))


def chain(length, leaves):
    """One path of calls, and a sample at each of many leaves below it."""
    ids = list(range(1, length + leaves + 1))
    back = [1] * length + list(range(1, leaves + 1))
    nodes = record(Kind.DEFINITIONS, tables={Table.STACKS: [ids, back, [0] * len(ids)]})
    zeros = [0] * leaves
    return file_of(
        nodes, record(Kind.DATA, tables={Table.SAMPLES: [zeros, zeros, [n << 3 for n in ids[length:]], zeros]})
    )


def many_rows(rows):
    return record(Kind.DATA, tables={Table.SAMPLES: [bytes(rows)] * 4})


def false_starts():
    start = framing.EVENT_HEADER.pack(Kind.DATA, 0, 1, 0, 4 << 20) + b"hrrd" + bytes(20)
    return framing.whole_file([HEAD], closed=False) + start * 150_000


EVENTS = {
    "huge length": lambda: file_of()[:-44] + framing.EVENT_HEADER.pack(Kind.DATA, 1, 1, 0, 2**32 - 1) + file_of()[-44:],
    "huge table": lambda: file_of(stored(Kind.DATA, struct.pack("<IBBIB", 0, 1, 64, 2**32 - 1, 8))),
    "huge id": lambda: file_of(record(Kind.DEFINITIONS, tables={Table.FRAMES: [[2**40], [1], [1]]})),
    "huge time": lambda: file_of(HEAD._replace(last_ns=2**64 - 1)),
    "huge number": lambda: file_of(with_json(Kind.NOTES, b'{"notes":[[' + b"9" * 10**6 + b',"x",{}]]}')),
    "honest bomb": lambda: bomb(512 << 20),
    "lying bomb": lambda: bomb(1000),
    "deep JSON": lambda: file_of(with_json(Kind.NOTES, b'{"notes":' + b"[" * 400_000)),
    "wide JSON": lambda: file_of(with_json(Kind.DEFINITIONS, b'{"threads":[' + b"[]," * 5_000_000 + b"[]]}")),
    "many labels": lambda: framing.whole_file([record(Kind.HEAD, {**HEAD_JSON, "labels": [["a", "b"]] * 9999})]),
    "many rows": lambda: file_of(*[many_rows(990_000)] * 100),
    "many rows in a large file": lambda: file_of(
        many_rows(990_000), stored(0xEFFF, bytes(MAX_SEGMENT_BYTES - 200_000)), many_rows(99_000)
    ),
    "many records": lambda: file_of(*[stored(0xEFFF, b"")] * 150_000),
    "false starts": false_starts,
    "cyclic stack": lambda: file_of(record(Kind.DEFINITIONS, tables={Table.STACKS: [[1], [0], [0]]})),
    "endless stack": lambda: chain(MAX_ID - 1, 1),
    "many deep stacks": lambda: chain(1000, 400_000),
    "too large": lambda: file_of() + bytes(MAX_SEGMENT_BYTES),
}


ODD_VALUES = [None, -1, 2**63 - 1, 2**64, 1.5, "\ud800", "", [], [[]], {"a": {}}]


def with_one_odd_value(value):
    """Every copy of a JSON value in which one part is replaced or missing."""
    yield from ODD_VALUES
    if isinstance(value, dict):
        for key, item in value.items():
            yield {k: v for k, v in value.items() if k != key}
            yield from ({**value, key: odd} for odd in with_one_odd_value(item))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield value[:at]
            yield from ([*value[:at], odd, *value[at + 1 :]] for odd in with_one_odd_value(item))


def variants(events):
    """Every copy of a segment in which one JSON value, or one column, is odd."""
    packets = list(dict.fromkeys(framing.scan(events, 100).packets))
    for at, packet in enumerate(packets):
        document, words = unpack(packet, Load())
        tables = {table: [array("q", column) for column in columns] for table, columns in words.items()}
        changes = [(odd, tables) for odd in with_one_odd_value(document) if document and isinstance(odd, dict)]
        for table, columns in tables.items():
            for n, column in enumerate(columns):
                changes.append((document, {**tables, table: columns[:n]}))
                for value in (0, 2**19, 2**63 - 1):
                    changes.append(
                        (document, {**tables, table: [*columns[:n], [value] * len(column), *columns[n + 1 :]]})
                    )
        for change in changes:
            yield framing.whole_file(
                [*packets[:at], pack(packet.kind, packet[1:3], Load(), *change), *packets[at + 1 :]]
            )


def write_all(folder):
    """Gives the path of each."""
    paths = {}
    for name, content in EVENTS.items():
        paths[name] = folder / name
        (paths[name] / "pid-4242").mkdir(parents=True)
        (paths[name] / "pid-4242/events.bin").write_bytes(content())
    paths["deep manifest"] = folder / "deep manifest"
    (paths["deep manifest"] / "pid-1").mkdir(parents=True)
    (paths["deep manifest"] / "pid-1/manifest.json").write_text("[" * 200_000)
    with zipfile.ZipFile(paths.setdefault("zip bomb", folder / "zip bomb"), "w", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr("pid-1/events.bin", bytes(8 << 20))
    with zipfile.ZipFile(paths.setdefault("zip directory", folder / "zip directory"), "w") as packed:
        for number in range(200):
            packed.writestr(f"{number}{'x' * 60_000}", json.dumps(number))
    return paths
