"""Clients against the real HAProxy, with few descriptors so that it is soon full."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.client import HTTPConnection, HTTPResponse

import pytest

from cluster.hooks.ingress_limits import CONNECTIONS, DESCRIPTORS, room_for, shortage
from tests.support.ingress import ingress

LIMIT = 512
UPLOAD = b"POST /refuse HTTP/1.1\r\nhost: a\r\ncontent-length: 1000\r\n\r\nab"
HTTP2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def hasty(tmp_path_factory):
    with ingress(tmp_path_factory.mktemp("hasty"), LIMIT, seconds=1) as address:
        yield address


@pytest.fixture(scope="module")
def patient(tmp_path_factory):
    """No time-out makes room here."""
    with ingress(tmp_path_factory.mktemp("patient"), LIMIT, seconds=3600) as address:
        yield address


def connect(address, data):
    connection = socket.create_connection(address, timeout=30)
    with suppress(ConnectionError):
        connection.sendall(data)
    return connection


def reply_on(connection):
    reply = HTTPResponse(connection)
    reply.begin()
    assert reply.headers["content-type"] == "application/json"
    return reply.status, json.loads(reply.read())


def ask(address, path, body=None, **headers):
    client = HTTPConnection(*address, timeout=30)
    client.request("POST" if body else "GET", path, body, headers)
    with client.sock as connection:
        return reply_on(connection)


def test_the_room_follows_the_limit_on_open_files():
    assert (room_for(1 << 20).crowded, shortage(DESCRIPTORS)) == (2 * CONNECTIONS, None)
    assert "room for 18,144 idle connections or 9,072 requests" in shortage(20_000)
    for limit in (256, 1024, 4096, 20_000):
        room = room_for(limit)
        assert (
            0.75 * limit
            < room.crowded
            < room.pressed
            < room.accepted
            < room.busy
            < room.full
            < limit
        )


@slow
@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"GET / HT",
        b"GET / HTTP/1.1\r\n\r\n",
        UPLOAD,
        HTTP2,
        UPLOAD.replace(b"POST /refuse", b"GET /health"),
    ],
    ids=["silent", "half-headers", "keep-alive", "refused-upload", "http2", "get-with-body"],
)
def test_clients_past_the_limit_leave_room_for_requests(patient, sent):
    with ExitStack() as stack:
        for _ in range(2 * LIMIT):
            connection = stack.enter_context(connect(patient, sent))
            if b"HTTP/1.1" in sent:
                assert reply_on(connection)[0] in (200, 401, 503)
        time.sleep(0 if sent else 1.5)  # the kernel hands over silent connections late
        for _ in range(10):
            assert ask(patient, "/health")[0] == 200
            assert ask(patient, "/read", b"x" * 100_000)[1]["size"] == 100_000
        assert ask(patient, "/refuse", b"x")[1]["size"] == 0  # the router's own body


@slow
def test_health_and_keys_are_answered_when_keyless_requests_fill_the_room(patient):
    with ExitStack() as stack:
        for _ in range(LIMIT):
            stack.enter_context(connect(patient, b"GET /hold HTTP/1.1\r\n\r\n"))
            if (reply := ask(patient, "/"))[0] != 200:
                break
        assert (reply[0], reply[1]["error"]["code"]) == (503, "capacity_exceeded")
        assert ask(patient, "/", authorization="Bearer any")[0] == 200
        assert ask(patient, "/health")[0] == 200


@slow
@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"junk\0\r\n\r\n", 400),
        (b"GET /" + b"a" * 20_000 + b" HTTP/1.1\r\n\r\n", 414),
        (b"GET / HTTP/1.1\r\na: " + b"a" * 15_200 + b"\r\n\r\n", 431),
        (b"\x16\x03\x01", 400),
        (b"POST / HTTP/1.1\r\ntransfer-encoding: gzip, other\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\ncontent-length: x\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 200 + b"\r\n", 400),
        (b"GET / HT", 408),
        *((b"GET /status/%d HTTP/1.1\r\n\r\n" % status, status) for status in (400, 500, 503)),
    ],
    ids=lambda value: str(value)[:24],
)
def test_every_error_is_json(hasty, sent, status):
    with connect(hasty, sent) as connection:
        found, body = reply_on(connection)
    assert (found, body["success"]) == (status, False)
    assert body["error"]["message"] == body["errors"][0]["message"]


@slow
def test_idle_and_stalled_clients_are_closed_but_silent_requests_and_pools_are_not(hasty):
    sent = b"", UPLOAD, b"GET /wait?3 HTTP/1.1\r\n\r\n", b"GET / HTTP/1.1\r\n\r\n"
    with ExitStack() as stack:
        idle, stalled, silent, pooled = (stack.enter_context(connect(hasty, s)) for s in sent)
        assert [reply_on(each)[0] for each in (stalled, pooled, silent)] == [401, 200, 200]
        assert idle.recv(1) == stalled.recv(1) == b""
        pooled.sendall(sent[-1])
        assert reply_on(pooled)[0] == 200


@slow
def test_a_refused_upload_cannot_trickle_on_for_ever(hasty):
    with connect(hasty, UPLOAD) as connection:
        assert reply_on(connection)[0] == 401
        with pytest.raises(ConnectionError):
            for _ in range(200):
                connection.sendall(b"x")
                time.sleep(0.1)


@slow
def test_a_reader_that_keeps_reading_may_outlast_the_time_outs(hasty):
    with connect(hasty, b"GET /large HTTP/1.1\r\n\r\n") as connection:
        reply, size = HTTPResponse(connection), 0
        reply.begin()
        while part := reply.read(1 << 20):
            size += len(part)
            time.sleep(0.15)
    assert size == int(reply.headers["content-length"])


@slow
def test_an_early_refusal_reaches_a_client_that_reads_only_after_its_upload(patient):
    assert ask(patient, "/refuse", b"x" * (64 << 20))[0] == 401


@slow
def test_a_client_cannot_set_serves_own_header(patient):
    _, seen = ask(patient, "/", **{"X-Request-Disconnect-Disabled": "?1", "x-other": "1"})
    assert [name for name in seen["headers"] if name.startswith("x-")] == ["x-other"]


@slow
def test_headers_may_come_in_parts_even_when_it_is_crowded(patient):
    with ExitStack() as stack:
        while True:
            client = HTTPConnection(*patient, timeout=30)
            stack.callback(client.close)
            client.request("GET", "/")
            if (reply := client.getresponse()).read() and reply.will_close:
                break
        with connect(patient, b"GET / HT") as connection:
            time.sleep(0.1)
            connection.sendall(b"TP/1.1\r\n\r\n")
            assert reply_on(connection)[0] == 200
        with connect(patient, b"GET / HT") as connection:
            assert reply_on(connection)[0] == 408


@slow
def test_http2_and_long_headers_are_served(hasty):
    assert ask(hasty, "/read", b"x" * 50_000, long="a" * 15_000)[0] == 200
    with connect(hasty, HTTP2 + b"\0\0\0\4\0\0\0\0\0") as connection:
        assert connection.recv(9)[3] == 4  # a SETTINGS frame


@slow
def test_a_flood_of_wrong_keys_stops_at_the_proxy_and_keeps_out_no_known_key_or_health(tmp_path):
    with ingress(tmp_path, LIMIT, seconds=10, strangers=3) as address:
        assert ask(address, "/accept", authorization="Bearer right")[0] == 200
        assert ask(address, "/reload")[0] == 200
        time.sleep(1)  # for the old process to hand over its table
        flood, others = [], []
        for number in range(50):
            flood.append(ask(address, "/refuse", authorization=f"Bearer {number}")[0])
            others.append(ask(address, "/accept", authorization="Bearer right"))
            others.append(ask(address, "/health", **{f"x-{number}": "1"}))
        assert set(flood) == {401, 503}
        assert {status for status, _ in others} == {200}
        from_router = [f"x-{n}" in body["headers"] for n, (_, body) in enumerate(others[1::2])]
        assert set(from_router) == {True, False}
        assert [ask(address, p)[0] for p in ("/health?model=a", "/admin/database")] == [200, 200]


@slow
def test_a_flood_with_one_revoked_key_keeps_out_no_new_key(tmp_path):
    with ingress(tmp_path, LIMIT, seconds=10, strangers=3) as address:
        assert ask(address, "/accept", authorization="Bearer old")[0] == 200
        flood = [ask(address, "/refuse", authorization="Bearer old")[0] for _ in range(50)]
        assert set(flood) == {401, 503}
        assert ask(address, "/accept", authorization="Bearer new")[0] == 200


@slow
def test_a_valid_key_has_a_rate_only_once_a_router_says_that_it_floods(hasty):
    def flood(key):
        with ThreadPoolExecutor(8) as threads:
            replies = threads.map(lambda _: ask(hasty, "/accept", authorization=key), range(400))
            return dict(replies)

    assert flood("loud").keys() == {200}
    ask(hasty, "/flooding", authorization="loud")
    replies = flood("loud")
    assert (replies.keys(), replies[429]["error"]["type"]) == ({200, 429}, "rate_limit_error")
    assert flood("other").keys() == {200}
