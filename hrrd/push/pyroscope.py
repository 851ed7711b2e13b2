"""Pyroscope's Push call, in the Connect protocol: one series with one pprof profile, as its own clients send it."""

from __future__ import annotations

import hashlib
import json
import uuid

from hrrd.export.pprof import STORE_TYPES, PprofWriter
from hrrd.export.protobuf import message, text
from hrrd.push.profiles import StoreProfile
from hrrd.push.rows import CPU, OFF_CPU
from hrrd.push.series import plain_name

HEADERS = {"content-type": "application/proto", "connect-protocol-version": "1"}
_PROFILE_NAMES = {CPU: "process_cpu", OFF_CPU: "off_cpu"}
# The field numbers of push.proto.
_REQUEST_SERIES = 1
_SERIES_LABEL, _SERIES_SAMPLE = 1, 2
_LABEL_NAME, _LABEL_VALUE = 1, 2
_SAMPLE_PROFILE, _SAMPLE_ID = 1, 2


def encode(profile: StoreProfile) -> bytes:
    """The series of one request succeed or fail separately, so that trying several again could count some twice."""
    parts: list[bytes] = []
    writer = PprofWriter(parts.append, profile.callees)
    writer.describe_types([(profile.kind, "nanoseconds")], STORE_TYPES[profile.kind], profile.period_ns)
    writer.describe_time(profile.start_ns, profile.duration_ns)
    for path, weight_ns in profile.stacks:
        writer.add_sample(writer.stack(path), [weight_ns])
    writer.finish()
    labels = sorted([("__name__", _PROFILE_NAMES[profile.kind]), *((plain_name(n), v) for n, v in profile.labels)])
    pairs = b"".join(message(_SERIES_LABEL, text(_LABEL_NAME, n), text(_LABEL_VALUE, v)) for n, v in labels)
    pprof = b"".join(parts)
    same_if_resent = uuid.UUID(bytes=hashlib.sha256(pairs + pprof).digest()[:16], version=4)
    sample = message(_SERIES_SAMPLE, message(_SAMPLE_PROFILE, pprof), text(_SAMPLE_ID, str(same_if_resent)))
    return message(_REQUEST_SERIES, pairs, sample)


def explain(body: bytes) -> str:
    """The reason in an answer that is an error."""
    try:
        return str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return body.decode(errors="replace")


def rejection(body: bytes) -> str | None:
    """Pyroscope's good answer is empty, and never refuses a part."""
    return None
