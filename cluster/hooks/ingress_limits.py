"""HAProxy's limits on connections.

Once HAProxy is full, a new connection waits behind all others in the kernel's queue. So the last
part of its room is kept for requests. While it is that **crowded**, a new connection has little
time for its headers, and every connection is closed after its reply.
"""

from pathlib import Path
from typing import NamedTuple

from cluster.hooks.ingress_errors import BUSY, error_body
from cluster.hooks.ingress_floods import with_flood_gate
from cluster.hooks.templates import BACKEND, edit

CONNECTIONS = 20_000
HEADER_SECONDS = 10
STALL_SECONDS = 300  # for a client that should be sending or reading to do so
_CROWDED_MILLISECONDS, _PRESSED_MILLISECONDS = 1000, 50  # in place of HEADER_SECONDS
_MAX_HEADER_BYTES = 15_200  # about what HAProxy's buffer takes
_SEGMENT_BYTES = 1000  # the network splits no headers that are shorter
_SPARE, _OWN = 1536, 320  # descriptors: for new requests, and for health checks and idle pools
_REFUSALS = (400, 401, 403, 404, 405, 408, 409, 413, 422, 429, 500, 503)
_REFUSAL_HEADERS = (
    "retry-after",
    "www-authenticate",
    "x-request-id",
    "access-control-allow-origin",
)
_POOLED = 32  # idle connections to each router
# A connection takes one descriptor, and another while its request is at a router.
DESCRIPTORS = 2 * CONNECTIONS + _SPARE + _OWN


class Room(NamedTuple):
    """Numbers of descriptors that clients hold, in rising order."""

    crowded: int
    pressed: int  # headers must come at once
    accepted: int  # further connections wait in the kernel
    keyless: int  # further requests get a 503 if they name no key, except for /health
    busy: int  # and so do those that name one
    full: int  # further connections are closed


def room_for(descriptors: int) -> Room:
    descriptors = min(descriptors, DESCRIPTORS)
    full = descriptors - min(_OWN, descriptors // 16)
    spare = min(_SPARE, descriptors // 6)
    return Room(*(full - spare * left // 8 for left in (8, 6, 4, 3, 1, 0)))


def shortage(descriptors: int) -> str | None:
    """Returns a sentence for the operator, if this limit on open files is too low."""
    if (room := room_for(descriptors).crowded) >= 2 * CONNECTIONS:
        return None
    return (
        f"A process may open {descriptors:,} files, which is room for {room:,} idle connections "
        f"or {room // 2:,} requests; {CONNECTIONS:,} requests need {DESCRIPTORS:,}."
    )


def with_limits(template: str, descriptors: int) -> str:
    room = room_for(descriptors)
    bind = "bind {{ config.frontend_host }}:{{ config.frontend_port }}"
    servers = "{{ hc.default_server_directive }}"
    rules = [*_connection_rules(room), *_request_rules(room), *_reply_rules(room)]
    script = Path(__file__).with_name("first_request.lua")
    bodies = " ".join(f"{status} '{error_body(status)}'" for status in (400, 408, 414, 431))
    load = f"lua-load '{script}' {_MAX_HEADER_BYTES} {bodies}"
    changes = {
        # HAProxy asks for two descriptors a connection, and by default exits if it gets fewer.
        "maxconn {{ config.maxconn }}": f"maxconn {room.full}\n    no strict-limits\n    {load}",
        "    option splice-request\n    option splice-response\n": "",  # pipes are descriptors
        # The kernel keeps a silent connection for its first second, which costs no descriptor.
        bind: "\n    ".join([f"{bind} defer-accept", *rules]),
        # Otherwise a router that is merely busy has a quarter of a second for its second chance.
        servers: f"timeout check 5s\n    {servers} pool-max-conn {_POOLED}",
    }
    return with_flood_gate(edit(template, changes))


def _connection_rules(room: Room) -> list[str]:
    return [
        "mode tcp",  # in HTTP mode, no rule runs until the headers have come
        "no log",
        f"maxconn {room.accepted}",
        "backlog 65535",  # the kernel lowers it to its own limit
        f"timeout http-request {HEADER_SECONDS}s",
        f"timeout client {STALL_SECONDS}s",
        _count("tcp-request connection"),
        f"tcp-request connection reject if {_over(room.full)}",
        f"tcp-request inspect-delay {HEADER_SECONDS}s",
        *(f"tcp-request content {rule}" for rule in _first_request_rules(room)),
    ]


def _first_request_rules(room: Room) -> list[str]:
    """They run again whenever data comes. Lua is slow, so few connections may reach it."""
    partial, size = "!{ var(txn.is_whole) -m bool }", "var(txn.size) -m int"
    http2 = "{ var(txn.start) -m beg PRI }"
    return [
        "accept if { var(sess.is_http) -m bool }",
        "set-var(txn.began,ifnotset) date(0,ms)",
        "set-var(txn.is_whole) req.proto_http",
        "set-var(txn.size) req.len",
        f"reject if {_over(room.pressed)} {partial} {{ {size} 1:{_SEGMENT_BYTES} }}",
        f"set-var(txn.grace) int({_CROWDED_MILLISECONDS})",
        f"set-var(txn.grace) int({_PRESSED_MILLISECONDS}) if {_over(room.pressed)}",
        f"lua.hurry if {_over(room.crowded)} {partial}",
        "set-var(txn.is_whole) bool(1) if HTTP",  # waits for the headers, up to the delay
        "set-var(txn.waited) date(0,ms),sub(txn.began)",
        "set-var(txn.size) req.len",
        "set-var(txn.start) req.payload(0,3)",
        # A client's pool would take a 408 on an unused connection for the reply to a request.
        f"reject if {{ {size} 0 }}",
        f"reject if {http2} {_over(room.crowded)}",  # it could not be closed after one reply
        f"lua.judge if !{http2} {partial} || !{http2} {{ {size} gt {_MAX_HEADER_BYTES} }}",
        "set-var(sess.is_http) bool(1)",
        "switch-mode http",
    ]


def _request_rules(room: Room) -> list[str]:
    return [
        _count("http-request"),
        "acl has_body req.hdr_val(content-length) gt 0",
        "acl has_body req.hdr(transfer-encoding) -m found",
        "acl is_health path /health /-/healthz",  # KubeRay probes the second
        "acl has_key req.hdr(authorization) -m found",
        "acl has_key req.hdr(x-api-key) -m found",
        f"http-request return {BUSY} if {_over(room.keyless)} !has_key !is_health",
        f"http-request return {BUSY} if {_over(room.busy)} !is_health",
        f"http-request return {BUSY} if {_over(room.crowded)} has_body !METH_POST",
        f"http-request set-var(txn.may_stall) bool(1) if {_over(room.crowded)} has_body",
        # Serve reads this header, which is not for clients to set.
        "http-request del-header x-request-disconnect-disabled",
    ]


def _reply_rules(room: Room) -> list[str]:
    """After a router's early refusal HAProxy waits for the rest of the body, but not after its own.

    So while it is crowded, it repeats a refusal as its own. `status` takes only a constant.
    """
    refused = "{ var(txn.may_stall) -m bool } { status ge 300 }"
    saved = {name: f"txn.{name.replace('-', '_')}" for name in _REFUSAL_HEADERS}
    headers = " ".join(f"hdr {name} %[var({variable})]" for name, variable in saved.items())
    same = f"content-type application/json lf-string %[var(txn.body)] {headers} if {refused}"
    return [
        f"http-response wait-for-body time 1s if {refused}",
        f"http-response set-var(txn.body) res.body if {refused}",
        *(f"http-response set-var({v}) res.fhdr({name}) if {refused}" for name, v in saved.items()),
        *(f"http-response return status {n} {same} {{ status {n} }}" for n in _REFUSALS),
        f"http-response return {BUSY} if {refused}",
        f"http-after-response set-header connection close if {_over(room.crowded)}",
    ]


def _over(descriptors: int) -> str:
    return f"{{ var(sess.held) -m int gt {descriptors} }}"


def _count(rule: str) -> str:
    """Returns rules that put the number of descriptors that clients hold in `sess.held`."""
    return (
        f"{rule} set-var(sess.held) fe_conn{{% for backend in backends %}}\n"
        f"    {rule} set-var(sess.held) be_conn({BACKEND}),add(sess.held){{% endfor %}}"
    )
