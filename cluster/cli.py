"""The `baton` command."""

import io
import json
import shlex
import signal
import sys
import time
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

import typer
from typer import Argument, Option

from baton.errors import SetupError
from baton.specs import Device
from cluster.commands.admin import accounts, keys
from cluster.commands.admin.audit import audit
from cluster.commands.batch import command as batch
from cluster.commands.chat.command import chat
from cluster.commands.deploy import deploy
from cluster.commands.doctor import doctor
from cluster.commands.fetch import fetch
from cluster.commands.node import node
from cluster.commands.options import Location
from cluster.commands.schema import schema
from cluster.commands.serve_config import serve_config
from cluster.commands.status.command import status
from cluster.commands.usage import usage
from cluster.commands.verify import verify
from cluster.config import DEFAULT_MODEL, Config, load_config
from cluster.config.flags import Flags
from cluster.config.paths import locate_draft
from cluster.config.sections import LogLevel
from cluster.hooks.logs import never_fail_to_print
from cluster.launcher.local import LocalCluster, check_listen, start_local
from cluster.launcher.signals import StopSignals
from cluster.output import display
from cluster.output.release import print_release
from cluster.planning.planner import plan_cluster
from router.settings import DEFAULT_DRAIN_SECONDS

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

app = typer.Typer(
    help="Baton, an inference cluster for agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.callback(invoke_without_command=True)
def _options(
    shows_version: Annotated[bool, Option("--version", help="Print the version and exit.")] = False,
) -> None:
    if shows_version:
        print_release()
        raise typer.Exit


def _flag(text: str, default: object, **limits: Any) -> Any:
    return Option(help=text, show_default=str(default), **limits)


@app.command()
def serve(
    model: Annotated[
        str | None, Argument(help="A Hugging Face id or a directory.", show_default=DEFAULT_MODEL)
    ] = None,
    config: Annotated[Path | None, Option(help="A cluster file, in place of MODEL.")] = None,
    host: Annotated[str | None, _flag("The address to listen on.", "127.0.0.1")] = None,
    port: Annotated[int | None, _flag("The HTTP port.", 8000, min=1, max=65535)] = None,
    grpc_port: Annotated[int | None, _flag("The gRPC port.", 9000, min=1, max=65535)] = None,
    is_open: Annotated[
        bool, Option("--open", help="Allow anyone on any address, until there is a key.")
    ] = False,
    cors_origin: Annotated[
        list[str] | None, Option(help="An origin whose web pages may call the API. May repeat.")
    ] = None,
    allowed_host: Annotated[
        list[str] | None, Option(help="A host name to answer to without a key. May repeat.")
    ] = None,
    drain_seconds: Annotated[
        float | None,
        _flag("How long requests have to finish after SIGTERM.", DEFAULT_DRAIN_SECONDS),
    ] = None,
    routers: Annotated[int | None, _flag("Router replicas.", 1, min=1)] = None,
    workers: Annotated[
        int | None,
        Option(help="Workers that move between prefill and decode as the load changes.", min=1),
    ] = None,
    prefill: Annotated[
        int | None,
        _flag("Prefill workers. 0 turns disaggregation off.", "1, or 0 if GPUs are short", min=0),
    ] = None,
    decode: Annotated[int | None, _flag("Decode workers.", 1, min=1)] = None,
    tp: Annotated[int | None, _flag("Tensor-parallel ranks in each worker.", 1, min=1)] = None,
    dcp: Annotated[
        int | None, _flag("Decode context parallelism: tp ranks that divide the KV.", 1, min=1)
    ] = None,
    device: Annotated[
        Device | None, _flag("Where the model runs.", "cuda if usable, or cpu")
    ] = None,
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"] | None,
        _flag("The type of weights and KV.", "auto"),
    ] = None,
    quantize: Annotated[
        Literal["none", "int8"] | None, _flag("int8 halves the weights, on CPUs.", "none")
    ] = None,
    kv_dtype: Annotated[
        Literal["auto", "fp8"] | None, _flag("fp8 halves the KV, on recent GPUs.", "auto")
    ] = None,
    deterministic: Annotated[
        bool | None,
        _flag("On GPUs, keep seeded text independent of batch, cache and drafts.", "by model"),
    ] = None,
    kv_memory: Annotated[
        str | None, _flag("Each rank's KV pool, such as 2GiB.", "a share of free memory")
    ] = None,
    kv_host_memory: Annotated[
        str | None, _flag("Each worker's KV tier in host memory, such as 64GiB.", "none")
    ] = None,
    kv_disk: Annotated[
        str | None, _flag("Each worker's KV tier on disk, which survives a restart.", "none")
    ] = None,
    draft: Annotated[
        str | None, _flag("A draft model: a folder, a hub id, or mtp for the model's own.", "none")
    ] = None,
    draft_tokens: Annotated[
        int | None, _flag("The most draft tokens per sequence and step.", 32, min=0)
    ] = None,
    ttft_target: Annotated[float | None, _flag("The TTFT target, in seconds.", 2)] = None,
    inter_token_target: Annotated[
        float | None, _flag("The inter-token latency target, in seconds.", "5 idle steps, or 0.025")
    ] = None,
    log_level: Annotated[LogLevel | None, _flag("debug logs each placement.", "info")] = None,
    max_context: Annotated[
        int | None, _flag("Prompt + output tokens.", "the model's", min=2)
    ] = None,
    state_dir: Annotated[
        str | None, _flag("Holds the database, the log and the disk tier.", "~/.local/state/baton")
    ] = None,
    database: Location = None,
    random_weights: Annotated[
        bool, Option("--random-weights", help="Use random weights instead of loading them.")
    ] = False,
) -> None:
    """Run a cluster on this machine, in the foreground."""
    began = time.monotonic()
    signals = StopSignals(_STOP_SIGNALS)
    has_split = prefill is not None or decode is not None
    if config and (model or workers or has_split):
        raise SetupError("With --config, the file gives the models and the numbers of workers.")
    if workers and has_split:
        raise SetupError("--workers leaves the split to Baton. Leave out --prefill and --decode.")
    file = load_config(config) if config else None
    is_default = prefill is None and not workers
    default_prefill = [m.has_default_groups for m in file.models] if file else [is_default]
    flags = Flags(
        cluster={"routers": routers, "log_level": log_level, **_absolute(state_dir, database)}
        | {"drain_seconds": drain_seconds},
        listen={"host": host, "port": port, "grpc_port": grpc_port, "open": is_open or None}
        | {"cors_origins": cors_origin or None, "allowed_hosts": allowed_host or None},
        model={"dtype": dtype, "kv_dtype": kv_dtype, "max_context": max_context}
        | {"quantize": quantize, "random_weights": random_weights or None}
        | {"deterministic": deterministic, "draft": draft and locate_draft(draft, Path())},
        targets={"ttft": ttft_target, "inter_token": inter_token_target},
        group={"tp": tp, "dcp": dcp, "device": device, "kv_memory": kv_memory}
        | {"kv_host_memory": kv_host_memory, "kv_disk": kv_disk, "draft_tokens": draft_tokens},
    )
    settings = flags.apply(file or _one_model(model, workers, prefill, decode))

    check_listen(settings.listen)
    plan = plan_cluster(settings, default_prefill, serving=True)
    with start_local(settings, flags, plan, signals) as cluster:
        with display.progress("Starting Ray") as show:
            cluster.await_ready(show)
        _show_ready(cluster, time.monotonic() - began)
        cluster.watch()


@app.command()
def check(file: Annotated[Path, Argument(help="A cluster file.")]) -> None:
    """Validate a cluster file and print its memory plan. Needs no weights and no GPU."""
    config = load_config(file)
    plan_cluster(config, [model.has_default_groups for model in config.models], serving=False)


def _show_ready(cluster: LocalCluster, seconds: float) -> None:
    name = quote(cluster.launch.groups[0].model.name, safe="/@")
    body = {"messages": [{"role": "user", "content": "What is prefix caching?"}], "stream": True}
    target = shlex.quote(f"{cluster.url}/client/v4/accounts/me/ai/run/{name}")
    if cluster.needs_keys:
        target = shlex.quote(f"{cluster.url}/v1/chat/completions")  # this route needs no account
        target += ' -H "authorization: Bearer $BATON_API_KEY"'
        body["model"] = cluster.launch.groups[0].model.name
    display.say(
        f"Ready at {cluster.url} after {seconds:.0f} s (gRPC port {cluster.launch.grpc_port}, "
        f"log {cluster.launch.log}). Ctrl-C stops it. Try:\n\n"
        f"  curl {target} -H 'x-session-affinity: ses_1' -d {shlex.quote(json.dumps(body))}\n"
    )


for command in (deploy, fetch, node, serve_config, schema, status, chat, verify, doctor, usage):
    app.command()(command)
app.command()(audit)
app.add_typer(keys.app)
app.add_typer(accounts.app)
app.add_typer(batch.app)


def _one_model(
    model: str | None, workers: int | None, prefill: int | None, decode: int | None
) -> dict[str, Any]:
    groups = [{"role": "prefill", "replicas": prefill}, {"role": "decode", "replicas": decode}]
    if workers:
        groups = [{"role": "auto", "replicas": workers}]
    return {"models": [{"source": model or DEFAULT_MODEL, "groups": groups}]}


def _absolute(state_dir: str | None, database: str | None) -> dict[str, str | None]:
    """Makes the paths absolute, because `baton deploy` may run in another directory."""
    given = Config(models=[], state_dir=state_dir, database=database)
    return {
        "state_dir": state_dir and str(given.state_folder),
        "database": database and given.database_location,
    }


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may not encode a model's name
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.argv[1:2] in (["serve"], ["node"]):  # their output is a log, and not a result
        never_fail_to_print()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # runs the clean-up
    for entry in entry_points(group="baton.commands"):
        app.add_typer(entry.load())
    try:
        app()
    except SetupError as error:
        sys.exit(f"Error: {error}")
