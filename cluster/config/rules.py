"""Checks the rules of the cluster file that types cannot express, such as those between keys."""

from collections.abc import Iterable
from pathlib import Path

from yarl import URL

from cluster.config.draft import Draft
from cluster.config.errors import ConfigError, KeyPath, dotted
from cluster.config.group import Group
from cluster.config.paths import locate_database
from cluster.config.sections import Config, Model
from cluster.config.sizes import parse_size
from router.limits import MAX_BODY_BYTES
from router.settings import QueueSettings, Webhook

_KV_FORMAT = "disagree on KV format, which differs between CPU and GPU"


def check_rules(config: Config) -> None:
    names: list[tuple[KeyPath, str]] = []
    for index, model in enumerate(config.models):
        names.append((("models", index, "name"), model.title))
        names += [(("models", index, "aliases", i), name) for i, name in enumerate(model.aliases)]
    _refuse_repeats(names, "model")
    for index, model in enumerate(config.models):
        _check_model(model, ("models", index))
    if config.database:
        locate_database(config.database, Path())
    _check_queue(config.queue)
    if not 1 << 20 <= parse_size(config.responses.max_size) <= 1 << 60:
        problem = "should be from 1MiB to an exbibyte. To store nothing, set `retention_days: 0`."
        raise ConfigError(("responses", "max_size"), problem)
    _check_webhooks(config.webhooks)


def _check_model(model: Model, key_path: KeyPath) -> None:
    groups = {(*key_path, "groups", index): group for index, group in enumerate(model.groups)}
    _refuse_repeats((((*at, "name"), g.title) for at, g in groups.items()), "group")
    used = {at: group for at, group in groups.items() if group.replicas}
    if not any(group.can_decode for group in used.values()):
        problem = (
            "needs at least one decode replica. Add `{role: auto}` or `{role: decode}`, or raise "
            "`replicas`."
        )
        raise ConfigError((*key_path, "groups"), problem)
    for at, group in used.items():
        _check_device(group, at, model)
    if model.kv_dtype == "fp8" and model.device == "cpu":
        problem = "is fp8, which needs `device` cuda, not cpu. Leave it out, or use a GPU."
        raise ConfigError((*key_path, "kv_dtype"), problem)
    _check_quantize(model.quantize, key_path, model)
    if draft := model.draft_settings:
        _check_quantize(draft.quantize, (*key_path, "draft"), model)
        _check_fixed_tokens(draft, (*key_path, "draft"), used.values())
    least = sum(group.min_replicas * group.layout.ranks for group in model.groups)
    if least > (budget := model.scaling.accelerators or least):
        raise ConfigError(
            (*key_path, "scaling", "accelerators"),
            f"is {budget}, and the groups need {least} at their smallest, with one replica where "
            "`min` is 0. Raise it, or shrink them.",
        )


def _check_quantize(quantize: str, key_path: KeyPath, model: Model) -> None:
    if quantize == "int8" and model.device == "cuda":
        problem = "is int8, which needs `device` cpu, not cuda. Leave it out, or use the CPU."
        raise ConfigError((*key_path, "quantize"), problem)


def _check_fixed_tokens(draft: Draft, key_path: KeyPath, groups: Iterable[Group]) -> None:
    for group in groups:
        limit = group.draft_tokens  # the default is above any `fixed_tokens`
        if group.can_decode and limit is not None and (draft.fixed_tokens or 0) > limit:
            raise ConfigError(
                (*key_path, "fixed_tokens"),
                f"is {draft.fixed_tokens}, but the group {group.title} has `draft_tokens` "
                f"{limit}. Lower it, or raise that.",
            )


def _check_device(group: Group, key_path: KeyPath, model: Model) -> None:
    if group.accelerator and group.device == "cpu":
        raise ConfigError(key_path, "has both an `accelerator` and `device` cpu. Remove one.")
    if group.accelerator_memory and not group.accelerator:
        problem = "needs an `accelerator`. Add one, or use `kv_memory` to size the pool."
        raise ConfigError((*key_path, "accelerator_memory"), problem)
    if group.runs_on not in (None, model.device):
        raise ConfigError(
            (*key_path, "accelerator" if group.accelerator else "device"),
            f"makes the groups of {model.title} {_KV_FORMAT}. Give them all one `device`.",
        )
    if model.accelerators and not group.accelerator:
        raise ConfigError(
            (*key_path, "accelerator"),
            f"is missing, so the groups of {model.title} may {_KV_FORMAT}. Give `accelerator` to "
            "all of them or to none.",
        )


def _check_queue(queue: QueueSettings) -> None:
    if not 1024 <= parse_size(queue.max_batch_size) <= MAX_BODY_BYTES:
        problem = f"should be from 1KiB to {MAX_BODY_BYTES >> 20}MiB."
        raise ConfigError(("queue", "max_batch_size"), problem)
    if not 1024 <= parse_size(queue.max_file_size) <= 8 << 30:
        raise ConfigError(("queue", "max_file_size"), "should be from 1KiB to 8GiB.")
    for name in ("max_queued_size", "max_stored_size"):
        if not 1024 <= parse_size(getattr(queue, name)) <= 1 << 60:
            raise ConfigError(("queue", name), "should be from 1KiB to an exbibyte.")


def _check_webhooks(webhooks: list[Webhook]) -> None:
    """No message repeats the URL, which may contain a token."""
    for index, webhook in enumerate(webhooks):
        try:
            url = URL(webhook.url)
        except ValueError:
            url = URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise ConfigError(("webhooks", index, "url"), "should be an http:// or https:// URL.")
        if webhook.url in (other.url for other in webhooks[:index]):
            raise ConfigError(("webhooks", index, "url"), "is listed twice.")
        if bool(webhook.secret) == bool(webhook.secret_env):
            raise ConfigError(("webhooks", index), "needs `secret` or `secret_env`, not both.")


def _refuse_repeats(names: Iterable[tuple[KeyPath, str]], what: str) -> None:
    seen: dict[str, KeyPath] = {}
    for key_path, name in names:
        if (first := seen.setdefault(name, key_path)) != key_path:
            raise ConfigError(
                key_path,
                f"should differ from `{dotted(first)}`: the {what} name {name!r} is used twice. "
                "Give each its own.",
            )
