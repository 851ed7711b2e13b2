"""When a request is made again, on a fake clock, and what it carries."""

import base64
import email.utils
import importlib.metadata
import ssl
import subprocess
import time
from itertools import pairwise

import pytest
from opentelemetry.proto.collector.profiles.v1development.profiles_service_pb2 import ExportProfilesServiceResponse

from hrrd.config.credentials import read_authorization
from hrrd.config.destination import find_destination
from hrrd.config.push import PushSettings, store_url
from hrrd.errors import HrrdError, UsageError
from hrrd.push.client import RequestOutcome, StoreClient, StoreReply
from hrrd.push.delivery import Delivery
from hrrd.push.pace import StoppedError
from hrrd.push.reporter import PushReporter
from tests.archive.helpers import command, snapshot
from tests.push.fake_pace import FakePace
from tests.push.stores import OTLP, PUSH, StandInStore, archive_totals, closed_port
from tests.support import require_program

SECRET = "s3cr3t-Token"
ACCEPTED, BUSY = StoreReply(RequestOutcome.ACCEPTED), StoreReply(RequestOutcome.TEMPORARY, "busy")


def deliver(replies, *, patience_s=None, expiry_s=None, pace=None):
    pace, replies = pace or FakePace(), iter(replies)
    delivery = Delivery(lambda _: next(replies), pace, PushReporter(), patience_s)
    return delivery.deliver(b"body", expiry_s and expiry_s * 10**9), pace.pauses


def test_pauses_double_with_jitter_up_to_a_limit():
    result, pauses = deliver([*[BUSY] * 9, ACCEPTED])
    assert result is None and len(set(pauses)) == 9
    assert all(most / 2 <= pause <= most for pause, most in zip(pauses, [1, 2, 4, 8, 16, 30, 30, 30, 30], strict=True))


def test_the_pause_that_a_store_asks_for_is_kept():
    assert deliver([BUSY._replace(retry_after_s=90), ACCEPTED]) == (None, [90])


def test_a_refused_profile_is_not_sent_again():
    assert deliver([StoreReply(RequestOutcome.REFUSED, "why")]) == (("refused", "why"), [])


def test_a_profile_is_given_up_once_it_is_too_old():
    result, pauses = deliver([BUSY] * 1000, expiry_s=600)
    assert result == ("too_old", "") and 600 <= sum(pauses) <= 630


def test_wrong_credentials_end_a_single_run_and_make_a_follower_wait():
    denied = StoreReply(RequestOutcome.MISCONFIGURED, "denied")
    assert deliver([denied, denied, ACCEPTED]) == (None, [60, 60])
    with pytest.raises(HrrdError, match="denied"):
        deliver([denied], patience_s=30)


def test_a_single_run_gives_up_within_its_patience():
    with pytest.raises(HrrdError, match="busy"):
        deliver([BUSY] * 1000, patience_s=30, pace=(pace := FakePace()))
    assert 7 < pace.elapsed_s <= 30


def test_the_word_to_stop_ends_the_waiting():
    with pytest.raises(StoppedError):
        deliver([BUSY], pace=FakePace(on_sleep=lambda: True))


def test_a_backlog_keeps_to_the_rate_and_to_the_cpu_budget():
    def sent_at(size, cpu_s):
        def post(_):
            times.append(pace.elapsed_s)
            pace.used_cpu_s += cpu_s
            return ACCEPTED

        times, pace = [], FakePace(cpu_share=0.05)
        delivery = Delivery(post, pace, PushReporter(), None)
        for _ in range(20):
            delivery.deliver(bytes(size), None)
        return [after - before for before, after in pairwise(times)][10:]

    assert sent_at(500_000, 0) == pytest.approx([0.5] * 9) and sent_at(1, 0.2) == pytest.approx([4] * 9)


def post(url, **settings):
    client = StoreClient(find_destination(PushSettings(url, **settings)))
    try:
        return client.post(b"")
    finally:
        client.close()


@pytest.mark.parametrize(
    ("outcome", "statuses"),
    [
        (RequestOutcome.TEMPORARY, (429, 502, 503, 504)),
        (RequestOutcome.REFUSED, (400, 413, 422, 500)),
        (RequestOutcome.MISCONFIGURED, (301, 401, 403, 404, 415)),
    ],
)
def test_what_each_status_means(store, outcome, statuses):
    store.script += [(status, {}, b"") for status in statuses]
    assert [post(store.url).outcome for _ in statuses] == [outcome] * len(statuses)


def test_retry_after_is_seconds_or_a_date(store):
    date = email.utils.formatdate(time.time() + 5000, usegmt=True)
    store.script += [(429, {"Retry-After": text}, b"") for text in ("7", date, "soon")]
    assert [post(store.url).retry_after_s for _ in range(3)] == [7, pytest.approx(5000, abs=300), 0]


def test_a_store_that_is_not_there_hangs_up_or_is_silent_is_tried_again(store, monkeypatch):
    store.is_down = True
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "50")
    with closed_port() as holder:
        url = f"http://127.0.0.1:{holder.getsockname()[1]}"
        replies = [post(url), post(store.url)]
        holder.listen()
        replies.append(post(url, protocol="otlp"))
    assert {reply.outcome for reply in replies} == {RequestOutcome.TEMPORARY}
    assert "Connection refused" in replies[0].reason and "no answer came in 0.05 s" in replies[2].reason


def test_a_page_for_logging_in_is_not_taken_for_a_store(store):
    store.script.append((200, {"Content-Type": "text/html"}, b"<html>"))
    assert post(store.url).outcome is RequestOutcome.MISCONFIGURED


def test_a_partial_success_is_reported_and_not_sent_again(archive, store):
    answer = ExportProfilesServiceResponse(partial_success={"rejected_profiles": 1, "error_message": "too odd"})
    store.script += [(200, {}, answer.SerializeToString()), (400, {}, b"\x08\x03\x12\x03bad")]
    done = command("push", archive, "--to", store.url, "--protocol", "otlp")
    assert done.code == 1 and "rejected a profile: too odd" in done.err
    assert len({request.body for request in store.requests}) == len(store.requests)
    store.script.append((400, {}, b"\x08\x03\x12\x03bad"))
    assert post(store.url, protocol="otlp").reason == "the store answered 400: bad"


BASIC = f"Basic {base64.b64encode(f'123:{SECRET}'.encode()).decode()}"


@pytest.mark.parametrize(
    ("saved", "header"),
    [
        (f"123:{SECRET}\n".encode(), BASIC),
        (f"\ufeff 123:{SECRET} \r\n\r\n".encode(), BASIC),
        (f"# Grafana\n123:{SECRET}".encode("utf-16"), BASIC),
        (f"Authorization: {BASIC}".encode(), BASIC),
        (f"basic 123:{SECRET}".encode(), BASIC),
        (SECRET.encode(), f"Bearer {SECRET}"),
        (f"bearer 1:{SECRET}".encode(), f"Bearer 1:{SECRET}"),
    ],
)
def test_credentials_as_people_save_them(tmp_path, saved, header):
    (tmp_path / "key").write_bytes(saved)
    assert read_authorization(str(tmp_path / "key")) == header


@pytest.mark.parametrize("saved", ["", "me\n{}", "me {}", '"me:{}"', "me:\x1b{}", "TOKEN={}", "me: {}", "{}" * 2000])
def test_doubtful_credentials_are_refused_without_being_shown(tmp_path, saved):
    (tmp_path / "key").write_text(saved.replace("{}", SECRET))
    with pytest.raises(UsageError, match="write one line") as caught:
        read_authorization(str(tmp_path / "key"))
    assert SECRET not in str(caught.value)


def test_credentials_reach_the_store_and_nothing_else(archive, store, tmp_path):
    (tmp_path / "key").write_text(f"123:{SECRET}")
    flags = ("--credentials", tmp_path / "key", "--tenant", "team-a")
    with StandInStore() as elsewhere:
        store.script.append((401, {}, f"bad {BASIC} or {SECRET}".encode()))
        store.script.append((307, {"Location": f"{elsewhere.url}{PUSH}?key={SECRET}"}, b""))
        runs = [command("push", archive, "--to", store.url, *flags) for _ in range(3)]
    assert [run.code for run in runs] == [1, 1, 0] and elsewhere.requests == [] and elsewhere.url in runs[1].err
    assert {(r.headers["authorization"], r.headers["x-scope-orgid"]) for r in store.requests} == {(BASIC, "team-a")}
    assert store.totals() == archive_totals(archive)
    assert not any(secret in str([runs, snapshot(archive)]) for secret in (SECRET, BASIC[6:]))


@pytest.mark.parametrize(
    "words",
    [
        "--to http://me:{secret}@{host}",
        "--to http://{host}/?token={secret}",
        "--to http://{host} http://me:{secret}@{host}",
        "--to http://{host} --credentials me:{secret}",
    ],
)
def test_credentials_on_the_command_line_are_refused_without_being_shown(archive, store, words):
    done = command("push", archive, *words.format(secret=SECRET, host=store.url.removeprefix("http://")).split())
    assert done.code == 2 and SECRET not in done.err and store.requests == []


@pytest.mark.parametrize("suffix", ["", "/", PUSH, f"{PUSH}/ "])
def test_one_store_however_its_address_is_typed(store, suffix):
    typed = store.url.upper() + suffix
    assert find_destination(PushSettings(store_url(typed))).url == store.url + PUSH


def test_the_standard_variables(archive, store, monkeypatch):
    variables = {"ENDPOINT": f"{store.url}/base/", "HEADERS": "Api-Key=a%20b, x=1", "COMPRESSION": "none"}
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)
    monkeypatch.setenv("OTEL_SERVICE_NAME", "llm")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "k8s.cluster.name=east%201,rank=9")
    assert command("push", archive, "--protocol", "otlp").code == 0
    request = store.requests[-1]
    assert (request.path, request.headers["api-key"], request.headers["x"]) == (f"/base{OTLP}", "a b", "1")
    assert "content-encoding" not in request.headers
    assert {"service.name": "llm", "k8s.cluster.name": "east 1", "rank": "3"}.items() <= store.profiles[
        0
    ].labels.items()

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROFILES_ENDPOINT", f"{store.url}/as/it/is")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROFILES_HEADERS", "y=2")
    assert command("push", archive, "--protocol", "otlp").code == 0
    assert store.requests[-1].path == "/as/it/is" and store.requests[-1].headers.keys() & {"x", "y"} == {"y"}
    assert command("push", archive, "--to", store.url).code == 0
    assert not store.requests[-1].headers.keys() & {"api-key", "y"}


@pytest.mark.parametrize(
    ("name", "value"),
    [("PROTOCOL", "grpc"), ("TIMEOUT", "10s"), ("HEADERS", SECRET), ("HEADERS", f"a={SECRET}%0D%0Ab: c")],
)
def test_a_bad_variable_is_named(archive, store, monkeypatch, name, value):
    monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)
    done = command("push", archive, "--to", store.url, "--protocol", "otlp")
    assert done.code == 2 and f"OTEL_EXPORTER_OTLP_{name}: " in done.err and SECRET not in done.err


def test_an_old_schema_is_refused_with_the_extras_name(archive, store, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "1.42.0")
    done = command("push", archive, "--to", store.url, "--protocol", "otlp")
    assert done.code == 2 and "extra `otlp`" in done.err


def test_a_proxy_is_used_for_all_but_loopback(store, monkeypatch):
    monkeypatch.setenv("http_proxy", store.url.replace("//", "//me:p%40ss@"))
    monkeypatch.setenv("no_proxy", "")
    with StandInStore() as behind:
        assert post(behind.url).outcome is RequestOutcome.ACCEPTED and store.requests == []
        monkeypatch.setattr("hrrd.config.destination.Destination.is_loopback", False)
        assert post(behind.url).outcome is RequestOutcome.ACCEPTED
    [request] = store.requests
    assert request.path == behind.url + PUSH
    assert base64.b64decode(request.headers["proxy-authorization"][6:]) == b"me:p@ss"


def test_tls_checks_the_store_and_shows_a_certificate(archive, tmp_path):
    for name in ("store", "client"):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{name}.key"]
        names = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1", "-out", f"{name}.pem"]
        words = [require_program("openssl"), "req", "-x509", *key, *names]
        subprocess.run(words, cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tmp_path / "client.pem")
    tls.load_cert_chain(tmp_path / "store.pem", tmp_path / "store.key")
    tls.verify_mode = ssl.CERT_REQUIRED
    files = {"ca": "store.pem", "certificate": "client.pem", "key": "client.key"}
    with StandInStore(tls) as store:
        assert "certificate is not trusted" in command("push", archive, "--to", store.url).err
        assert post(store.url, ca=str(tmp_path / "store.pem")).outcome is not RequestOutcome.ACCEPTED
        assert store.requests == []
        done = command("push", archive, "--to", store.url, *(f"--{k}={tmp_path / v}" for k, v in files.items()))
    assert done.code == 0 and store.totals() == archive_totals(archive)
