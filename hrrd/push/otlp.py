"""OpenTelemetry's profiles over HTTP, in the layout of version 1.10 of its schema."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable
from typing import Any

from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from google.protobuf.wrappers_pb2 import Int32Value
from opentelemetry.proto.collector.profiles.v1development.profiles_service_pb2 import (
    ExportProfilesServiceRequest,
    ExportProfilesServiceResponse,
)
from opentelemetry.proto.profiles.v1development.profiles_pb2 import ProfilesDictionary

from hrrd import __version__
from hrrd.analysis.names import Callee, Role
from hrrd.printable import printable
from hrrd.push.profiles import StoreProfile
from hrrd.push.rows import CPU
from hrrd.push.series import HOST, SERVICE

HEADERS = {"content-type": "application/x-protobuf", "otlp-profiles-development-version": "1"}
_ATTRIBUTES = {
    SERVICE: "service.name",
    HOST: "host.name",
    "comm": "process.executable.name",
    "pod": "k8s.pod.name",
    "pod_uid": "k8s.pod.uid",
    "namespace": "k8s.namespace.name",
    "container": "container.id",
}
_FRAME_TYPES = {Role.PYTHON: "cpython", Role.KERNEL: "kernel"}
_STATUS_MESSAGE = 2  # in google.rpc.Status, whose first field is a number


def encode(profile: StoreProfile) -> bytes:
    request = ExportProfilesServiceRequest()
    tables, of_resource = _OtlpTables(request.dictionary), request.resource_profiles.add()
    for name, value in {_ATTRIBUTES.get(name, name): value for name, value in profile.labels}.items():
        of_resource.resource.attributes.add(key=name).value.string_value = value
    of_scope = of_resource.scope_profiles.add()
    of_scope.scope.name, of_scope.scope.version = "hrrd", __version__
    out = of_scope.profiles.add(time_unix_nano=max(0, profile.start_ns), duration_nano=profile.duration_ns)
    if profile.kind == CPU:  # the only form that Pyroscope takes for CPU time: it multiplies the counts by the period
        sample_type, out.period = ("samples", "count"), profile.period_ns
        out.period_type.type_strindex, out.period_type.unit_strindex = map(tables.string, (CPU, "nanoseconds"))
    else:
        sample_type = (profile.kind, "nanoseconds")
    out.sample_type.type_strindex, out.sample_type.unit_strindex = map(tables.string, sample_type)
    functions = dict.fromkeys(function for path, _ in profile.stacks for function in path)
    locations = {function: tables.location(profile.callees[function]) for function in functions}
    values: dict[int, int] = {}
    for path, weight_ns in profile.stacks:
        stack = tables.stack(tuple(map(locations.__getitem__, path)))
        values[stack] = values.get(stack, 0) + weight_ns // (out.period or 1)
    for stack, total in values.items():
        out.samples.add(stack_index=stack, values=[total])
    out.profile_id = hashlib.sha256(request.SerializeToString()).digest()[:16]  # the same if it is sent again
    return bytes(request.SerializeToString())


def explain(body: bytes) -> str:
    """The reason in an answer that is an error. A proxy's is text."""
    try:
        for field in UnknownFieldSet(Int32Value.FromString(body)):
            if field.field_number == _STATUS_MESSAGE and isinstance(field.data, bytes):
                return field.data.decode(errors="replace")
    except DecodeError:
        pass
    return body.decode(errors="replace")


def rejection(body: bytes) -> str | None:
    """The reason, if a good answer says that the profile was not kept after all."""
    try:
        partial = ExportProfilesServiceResponse.FromString(body).partial_success
    except DecodeError:
        return None
    return (partial.error_message or "no reason was given") if partial.rejected_profiles else None


class _OtlpTables:
    """Fills a request's dictionary, with no entry twice. Each table starts with an empty one."""

    def __init__(self, dictionary: ProfilesDictionary) -> None:
        self._dictionary = dictionary
        self._strings = {"": 0}
        self._indices: dict[tuple[str, Hashable], int] = {}
        dictionary.string_table.append("")
        dictionary.link_table.add(trace_id=bytes(16), span_id=bytes(8))
        for table in ("mapping", "location", "function", "attribute", "stack"):
            getattr(dictionary, f"{table}_table").add()

    def string(self, value: str) -> int:
        if (value := printable(value)) not in self._strings:
            self._strings[value] = len(self._strings)
            self._dictionary.string_table.append(value)
        return self._strings[value]

    def stack(self, locations: tuple[int, ...]) -> int:
        return self._index("stack", locations, lambda: {"location_indices": locations})

    def location(self, callee: Callee) -> int:
        file, line = callee.source or (callee.path, 0)
        names = {"name_strindex": self.string(callee.name), "filename_strindex": self.string(file)}
        function = self._index("function", tuple(names.values()), lambda: names)
        mapping = self._index("mapping", (callee.path, callee.build_id), lambda: self._mapping(callee))
        frame_type = self._attribute("profile.frame.type", _FRAME_TYPES.get(callee.role, "native"))
        fields = {"mapping_index": mapping, "address": callee.offset, "attribute_indices": [frame_type]}
        key = (mapping, callee.offset, function, line)
        return self._index("location", key, lambda: fields | {"lines": [{"function_index": function, "line": line}]})

    def _mapping(self, callee: Callee) -> dict[str, Any]:
        """Every file is mapped at 0, so an address is a file offset."""
        build_ids = [self._attribute("process.executable.build_id.gnu", callee.build_id)] if callee.build_id else []
        return {"memory_limit": 2**63, "filename_strindex": self.string(callee.path), "attribute_indices": build_ids}

    def _attribute(self, key: str, value: str) -> int:
        return self._index(
            "attribute",
            (key, value),
            lambda: {"key_strindex": self.string(key), "value": {"string_value": printable(value)}},
        )

    def _index(self, table: str, key: Hashable, fields: Callable[[], dict[str, Any]]) -> int:
        if (table, key) not in self._indices:
            entries = getattr(self._dictionary, f"{table}_table")
            entries.add(**fields())
            self._indices[table, key] = len(entries) - 1
        return self._indices[table, key]
