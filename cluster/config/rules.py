"""The rules of the cluster file that a value's type cannot state."""

from collections.abc import Iterable
from pathlib import Path

from yarl import URL

from cluster.config.errors import Mistake, Place, dotted
from cluster.config.paths import locate_database
from cluster.config.sections import Config, Group, Model
from cluster.config.sizes import parse_size
from router.limits import MAX_BODY_BYTES
from router.settings import QueueSettings, Webhook

_KV_FORMAT = "disagree on KV format, which differs between CPU and GPU"


def check_rules(config: Config) -> None:
    names: list[tuple[Place, str]] = []
    for index, model in enumerate(config.models):
        names.append((("models", index, "name"), model.title))
        names += [(("models", index, "aliases", i), name) for i, name in enumerate(model.aliases)]
    _refuse_repeats(names, "model")
    for index, model in enumerate(config.models):
        _check_model(model, ("models", index))
    if config.database:
        locate_database(config.database, Path())
    _check_queue(config.queue)
    _check_webhooks(config.webhooks)


def _check_model(model: Model, place: Place) -> None:
    groups = {(*place, "groups", index): group for index, group in enumerate(model.groups)}
    _refuse_repeats((((*at, "name"), g.name or g.role) for at, g in groups.items()), "group")
    used = {at: group for at, group in groups.items() if group.replicas}
    if not any(group.role == "decode" for group in used.values()):
        complaint = (
            "needs at least one decode replica. Add `{role: decode}`, or raise its `replicas`."
        )
        raise Mistake((*place, "groups"), complaint)
    for at, group in used.items():
        _check_device(group, at, model)
    if model.kv_dtype == "fp8" and model.device == "cpu":
        complaint = "is fp8, which needs `device` cuda, not cpu. Leave it out, or use a GPU."
        raise Mistake((*place, "kv_dtype"), complaint)
    if model.quantize == "int8" and model.device == "cuda":
        complaint = "is int8, which needs `device` cpu, not cuda. Leave it out, or use the CPU."
        raise Mistake((*place, "quantize"), complaint)
    least = sum(group.fewest * group.layout.ranks for group in model.groups)
    if least > (budget := model.scaling.accelerators or least):
        raise Mistake(
            (*place, "scaling", "accelerators"),
            f"is {budget}, and the groups need {least} at their smallest, with one replica where "
            "`min` is 0. Raise it, or shrink them.",
        )


def _check_device(group: Group, place: Place, model: Model) -> None:
    if group.accelerator and group.device == "cpu":
        raise Mistake(place, "has both an `accelerator` and `device` cpu. Remove one.")
    if group.accelerator_memory and not group.accelerator:
        complaint = "needs an `accelerator`. Add one, or use `kv_memory` to size the pool."
        raise Mistake((*place, "accelerator_memory"), complaint)
    if group.runs_on not in (None, model.device):
        raise Mistake(
            (*place, "accelerator" if group.accelerator else "device"),
            f"makes the groups of {model.title} {_KV_FORMAT}. Give them all one `device`.",
        )
    if model.accelerators and not group.accelerator:
        raise Mistake(
            (*place, "accelerator"),
            f"is missing, so the groups of {model.title} may {_KV_FORMAT}. Give `accelerator` to "
            "all of them or to none.",
        )


def _check_queue(queue: QueueSettings) -> None:
    if not 1024 <= parse_size(queue.max_batch_size) <= MAX_BODY_BYTES:
        complaint = f"should be from 1KiB to {MAX_BODY_BYTES >> 20}MiB."
        raise Mistake(("queue", "max_batch_size"), complaint)
    if not 1024 <= parse_size(queue.max_queued_size) <= 1 << 60:
        raise Mistake(("queue", "max_queued_size"), "should be from 1KiB to an exbibyte.")


def _check_webhooks(webhooks: list[Webhook]) -> None:
    """No message has the URL, which may hold a token."""
    for index, webhook in enumerate(webhooks):
        try:
            url = URL(webhook.url)
        except ValueError:
            url = URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise Mistake(("webhooks", index, "url"), "should be an http:// or https:// URL.")
        if webhook.url in (other.url for other in webhooks[:index]):
            raise Mistake(("webhooks", index, "url"), "is that of an earlier one. List each once.")
        if bool(webhook.secret) == bool(webhook.secret_env):
            raise Mistake(("webhooks", index), "needs either `secret` or `secret_env`, not both.")


def _refuse_repeats(names: Iterable[tuple[Place, str]], what: str) -> None:
    seen: dict[str, Place] = {}
    for place, name in names:
        if (first := seen.setdefault(name, place)) != place:
            raise Mistake(
                place,
                f"should differ from `{dotted(first)}`: the {what} name {name!r} is used twice. "
                "Give each its own.",
            )
