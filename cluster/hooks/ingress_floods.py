"""Keeps a flood of requests without a valid key from reaching the routers.

HAProxy cannot check a key, but it remembers the credentials that routers have accepted. All other
requests are **strangers'**, and share a rate. Past it, HAProxy answers them itself.
"""

from cluster.hooks.ingress_errors import FLOODED
from cluster.hooks.templates import BACKEND, edit

STRANGERS_PER_SECOND = 200

_TABLES = """
backend accepted_keys
    stick-table type binary len 32 size 100k expire 1d
backend strangers
    stick-table type string len 8 size 8 expire 1m store gpc0_rate(1s)
"""


def with_flood_gate(template: str) -> str:
    is_stranger = "!{ var(txn.key),in_table(accepted_keys) }"
    is_flood = f"{{ var(txn.lane),table_gpc0_rate(strangers) gt {STRANGERS_PER_SECOND} }}"
    is_health = "{ var(txn.lane) -m str health }"
    is_accepted = "{ var(txn.needs_key) -m bool } { status 200:299 429 }"
    has_router = f"{{% for backend in backends %}} {{ nbsrv({BACKEND}) gt 0 }}{{% endfor %}}"
    last_health = "status 200 content-type application/json lf-string %[var(proc.health)]"
    is_known = f"{{ var(proc.health) -m len gt 0 }}{has_router}"
    requests = [
        "set-var-fmt(txn.key) %[req.fhdr(authorization)]/%[req.fhdr(x-api-key)]",
        "set-var(txn.key) var(txn.key),sha2",
        "set-var(txn.needs_key) bool(1) if { path_beg /v1/ /client/ /tokenize /account /metrics }",
        "set-var(txn.needs_key) bool(1) if { path_beg /admin/ } !{ path /admin/database }",
        # Each kind of health check has a rate of its own, so that no other flood fails it.
        "set-var(txn.lane) str(other)",
        "set-var(txn.lane) str(model) if { path /health }",
        "set-var(txn.lane) str(health) if METH_GET { pathq /health }",
        f"return {last_health} if {is_health} {is_flood} {is_known}",
        f"return {FLOODED} if {is_flood} {is_health} || {is_flood} {is_stranger}",
    ]
    replies = [
        f"track-sc0 var(txn.key) table accepted_keys if {is_accepted}",
        f"track-sc1 var(txn.lane) table strangers if {is_health} || {is_stranger}",
        "sc-inc-gpc0(1)",
        f"unset-var(proc.health) if {is_health}",
        f"wait-for-body time 1s if {is_health} {{ status 200 }}",
        f"set-var(proc.health) res.body if {is_health} {{ status 200 }}",
    ]
    rules = [f"http-request {r}" for r in requests] + [f"http-response {r}" for r in replies]
    routes = "    # Routes endpoint\n"
    return edit(template, {routes: "".join(f"    {rule}\n" for rule in rules) + routes}) + _TABLES
