"""Reads pprof, Push and OTLP requests with Google's protobuf library, and checks the rules of the real stores."""

import re
import uuid
from collections import Counter, defaultdict
from typing import NamedTuple

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from opentelemetry.proto.collector.profiles.v1development.profiles_service_pb2 import ExportProfilesServiceRequest


class Received(NamedTuple):
    """One profile. `type` is spelt as Pyroscope does, and `stacks` gives the nanoseconds by names, innermost first."""

    type: str
    labels: dict
    start_ns: int
    duration_ns: int
    period: int
    stacks: Counter


CPU = "process_cpu:cpu:nanoseconds:cpu:nanoseconds"
OFF_CPU = "off_cpu:off_cpu:nanoseconds::"


def fields(data):
    found = defaultdict(list)
    for field in UnknownFieldSet(Empty.FromString(data)):
        found[field.field_number].append(field.data)
    return found


def one(message, number, default=0):
    return (message[number] or [default])[-1]


def numbers(parts):
    """Of a repeated field, packed or not."""
    for part in parts:
        if isinstance(part, int):
            yield part
            continue
        value = shift = 0
        for byte in part:
            value, shift = value | (byte & 127) << shift, shift + 7
            if byte < 128:
                yield value
                value = shift = 0


class Pprof:
    def __init__(self, data):
        self.size, self.message = len(data), (message := fields(data))
        self.strings = strings = [text.decode() for text in message[6]]
        self.types, self.period_types = (
            [(strings[one(pair, 1)], strings[one(pair, 2)]) for pair in map(fields, message[n])] for n in (1, 11)
        )
        self.samples, self.mappings, self.locations, self.functions = ([*map(fields, message[n])] for n in (2, 3, 4, 5))
        self.label_names = {strings[one(fields(label), 1)] for sample in self.samples for label in sample[3]}

    def stacks(self, column=0):
        names = {one(function, 1): self.strings[one(function, 2)] for function in self.functions}
        at = {one(location, 1): names[one(fields(location[4][0]), 1)] for location in self.locations}
        found = Counter()
        for sample in self.samples:
            found[tuple(at[location] for location in numbers(sample[1]))] += list(numbers(sample[2]))[column]
        return found

    def check_for_parca(self):
        assert self.strings[0] == "" and "" not in self.label_names and self.period_types
        for table in (self.mappings, self.locations, self.functions):
            assert [one(entry, 1) for entry in table] == list(range(1, len(table) + 1)), "ids are not sequential"
        assert all(one(location, 2) <= len(self.mappings) for location in self.locations)
        assert all(len(list(numbers(sample[2]))) == len(self.types) for sample in self.samples)

    def check_for_pyroscope(self):
        assert not any("-" in name for name, _ in self.types), "sample type contains -"
        assert self.period_types and self.size < 2_000_000 and len(self.samples) <= 16_000
        assert all(len(list(numbers(sample[1]))) <= 1000 for sample in self.samples)
        assert not self.label_names & {"pid", "tid"}


def read_push(body):
    for series in map(fields, fields(body)[1]):
        pairs = [(one(label, 1).decode(), one(label, 2).decode()) for label in map(fields, series[1])]
        labels = dict(pairs)
        assert len(labels) == len(pairs) <= 30 and labels["service_name"]
        assert all(re.fullmatch(r"[A-Za-z_][\w.]{0,1023}", n, re.ASCII) and len(v.encode()) <= 2048 for n, v in pairs)
        name = labels.pop("__name__")
        for sample in map(fields, series[2]):
            assert uuid.UUID(one(sample, 2).decode())
            (profile := Pprof(one(sample, 1))).check_for_pyroscope()
            times = (one(profile.message, number) for number in (9, 10, 12))
            yield Received(
                ":".join([name, *profile.types[0], *profile.period_types[0]]), labels, *times, profile.stacks()
            )


def read_otlp(body):
    """The type is the one that Pyroscope would give it."""
    request = ExportProfilesServiceRequest.FromString(body)
    known, strings = request.dictionary, request.dictionary.string_table
    assert strings[0] == "" and len(set(strings)) == len(strings)
    assert (known.link_table[0].trace_id, known.link_table[0].span_id) == (bytes(16), bytes(8))
    for name in ("mapping", "location", "function", "attribute", "stack"):
        entries = [entry.SerializeToString() for entry in getattr(known, f"{name}_table")]
        assert entries[0] == b"" and len(set(entries)) == len(entries), name
    assert {at for stack in known.stack_table for at in stack.location_indices} == {
        *range(1, len(known.location_table))
    }
    for location in known.location_table[1:]:
        assert strings[known.mapping_table[location.mapping_index].filename_strindex]
        [frame_type] = (known.attribute_table[at] for at in location.attribute_indices)
        assert strings[frame_type.key_strindex] == "profile.frame.type"
    for of_resource in request.resource_profiles:
        labels = {pair.key: pair.value.string_value for pair in of_resource.resource.attributes}
        assert len(labels) == len(of_resource.resource.attributes)
        for profile in (profile for scope in of_resource.scope_profiles for profile in scope.profiles):
            types = [
                strings[at]
                for t in (profile.sample_type, profile.period_type)
                for at in (t.type_strindex, t.unit_strindex)
            ]
            name = {
                ("samples", "count", "cpu", "nanoseconds", True): CPU,
                ("off_cpu", "nanoseconds", "", "", False): OFF_CPU,
            }[(*types, profile.period > 0)]
            assert len(profile.profile_id) == 16
            stacks = Counter()
            for sample in profile.samples:
                [value] = sample.values
                lines = (
                    known.location_table[at].lines[0] for at in known.stack_table[sample.stack_index].location_indices
                )
                names = tuple(strings[known.function_table[line.function_index].name_strindex] for line in lines)
                stacks[names] += value * (profile.period or 1)
            yield Received(name, labels, profile.time_unix_nano, profile.duration_nano, profile.period, stacks)
