"""Keeps a flood of requests from reaching the routers.

HAProxy cannot check a key, but it remembers the credentials that routers have accepted. All other
requests are **strangers'**. Each credential has a rate, so that repeating one wrong key shuts out
no new key, and all share a higher one. Past either, HAProxy answers by itself.

A valid credential has no rate until a router says that it floods. It then keeps one for as long as
it tries more calls than the routers would admit.
"""

from cluster.hooks.ingress_errors import FLOODED, TOO_FAST
from cluster.hooks.templates import BACKEND, edit
from router.pacing import CALLS_PER_SECOND
from router.settings import ACCEPTED_HEADER, FLOODING

PER_SECOND, _SHARED = 100, 4
_FLOODING_PER_TENTH = 20  # of a second, for each router. A longer period would let bursts in

# At a reload, the old process hands its tables to the new one, as to a peer.
_TABLES = """
peers reloads
    peer baton unix@{{ config.socket_path }}.peer
backend accepted
    stick-table type binary len 32 size 100k expire 1d store gpt0 peers reloads
backend strangers
    stick-table type binary len 32 size 10k expire 5s store gpc0_rate(1s)
backend lanes
    stick-table type string len 20 size 8 expire 5s store gpc0_rate(1s)
backend flooding
    stick-table type binary len 32 size 1k expire 10s
backend let_in
    stick-table type binary len 32 size 1k expire 2s store gpc0_rate(100ms),gpc1_rate(1s)
"""


def with_flood_gate(template: str) -> str:
    is_known = "{ var(txn.key),table_gpt0(accepted) -m int eq 1 }"
    is_health = "{ var(txn.lane) -m str health }"
    has_health = "{ var(proc.health) -m len gt 0 }"
    has_health += f"{{% for backend in backends %}} {{ nbsrv({BACKEND}) gt 0 }}{{% endfor %}}"
    last_health = "status 200 content-type application/json lf-string %[var(proc.health)]"
    is_counted, is_flood = "{ var(txn.is_counted) -m bool }", "{ var(txn.is_flood) -m bool }"
    was_refused = "{ var(txn.stranger),in_table(strangers) }"
    is_repeat = "{ var(txn.is_repeat) -m bool }"
    rates = {
        "var(txn.stranger),table_gpc0_rate(strangers)": PER_SECOND,
        "var(txn.lane),table_gpc0_rate(lanes)": _SHARED * PER_SECOND,
    }
    requests = [
        # Health checks and `baton keys` have lanes of their own, so that no other flood fails them.
        "set-var(txn.lane) str(other)",
        "set-var(txn.lane) path if { path /health /admin/database }",
        "set-var(txn.lane) str(health) if METH_GET { pathq /health }",
        "set-var-fmt(txn.key) %[req.fhdr(authorization)]/%[req.fhdr(x-api-key)]",
        "set-var(txn.stranger) var(txn.key),concat(/,txn.lane),sha2",
        "set-var(txn.key) var(txn.key),sha2",
        f"set-var(txn.is_counted) bool(1) if {is_health} || !{is_known}",
        *(
            f"set-var(txn.is_flood) bool(1) if {is_counted} {{ {r} gt {n} }}"
            for r, n in rates.items()
        ),
        f"return {last_health} if {is_flood} {is_health} {has_health}",
        f"return {FLOODED} if {is_flood}",
        # Replies are counted too late for a burst, so one that was refused lately counts at once.
        f"set-var(txn.is_repeat) bool(1) if {is_counted} {was_refused}",
        f"track-sc1 var(txn.stranger) table strangers if {is_repeat}",
        f"sc-inc-gpc0(1) if {is_repeat}",
        *_flooding_key_rules(f"!{is_counted} {{ var(txn.key),in_table(flooding) }}"),
    ]
    was_accepted = f"{{ res.hdr({ACCEPTED_HEADER}) -m found }}"
    is_flooding = f"{{ res.hdr({ACCEPTED_HEADER}) -m str {FLOODING} }}"
    replies = [
        f"track-sc0 var(txn.key) table accepted if {was_accepted} || {is_known} {{ status 401 }}",
        f"sc-set-gpt0(0) 1 if {was_accepted}",
        "sc-set-gpt0(0) 0 if { status 401 }",
        f"track-sc1 var(txn.stranger) table strangers if {is_counted} !{was_accepted}",
        f"track-sc2 var(txn.lane) table lanes if {is_counted} !{was_accepted}",
        f"sc-inc-gpc0(1) if {is_counted} !{is_repeat}",
        f"sc-inc-gpc0(2) if {is_counted}",
        f"track-sc1 var(txn.key) table flooding if {is_flooding}",
        f"del-header {ACCEPTED_HEADER}",
        f"unset-var(proc.health) if {is_health}",
        f"wait-for-body time 1s if {is_health} {{ status 200 }}",
        f"set-var(proc.health) res.body if {is_health} {{ status 200 }}",
    ]
    rules = [f"http-request {r}" for r in requests] + [f"http-response {r}" for r in replies]
    routes, timeout = "    # Routes endpoint\n", "    stats timeout 30s\n"
    changes = {
        routes: "".join(f"    {rule}\n" for rule in rules) + routes,
        timeout: f"{timeout}    localpeer baton\n",
    }
    return edit(template, changes) + _TABLES


def _flooding_key_rules(is_flooding: str) -> list[str]:
    """Tracking a key in `flooding` starts its ten seconds again."""
    routers = f"{{% for backend in backends[:1] %}}nbsrv({BACKEND}){{% else %}}int(1){{% endfor %}}"
    has_rate = "{ var(txn.routers) -m int gt 0 }"
    passed, tried = (f"sc_gpc{n}_rate(2),div(txn.routers)" for n in (0, 1))
    return [
        f"set-var(txn.routers) {routers} if {is_flooding}",
        f"track-sc2 var(txn.key) table let_in if {has_rate}",
        f"sc-inc-gpc1(2) if {has_rate}",
        f"track-sc1 var(txn.key) table flooding if {has_rate} {{ {tried} gt {CALLS_PER_SECOND} }}",
        f"return {TOO_FAST} if {has_rate} {{ {passed} ge {_FLOODING_PER_TENTH} }}",
        f"sc-inc-gpc0(2) if {has_rate}",
    ]
