"""Finds a model, on disk or on the hub, and reads its config files into a `ModelSpec`."""

from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)

from baton.blocks import DType
from baton.errors import SetupError
from baton.hub.fetch import fetch_model
from baton.hub.model_dir import CHAT_TEMPLATE, CONFIG, DEEPSEEK_ENCODING, has_tokenizer, read_json
from baton.models.families import parse_architecture
from baton.protocol import PROTOCOL_VERSION
from baton.specs import HubSource, ModelSpec, SamplingOptions
from cluster.config import Model
from cluster.config.paths import read_template
from cluster.planning.drafts import resolve_draft
from cluster.planning.sources import find_config, read_config
from cluster.planning.windows import without_idle_window

# From Kimi K2.5's model card. Its config holds only library defaults.
_KIMI_THINKING = SamplingOptions(temperature=1.0, top_p=0.95)
_KIMI_INSTANT = SamplingOptions(temperature=0.6, top_p=0.95)
# Tokens that end a turn, though some revisions' files do not say so.
_TURN_ENDS = {
    "kimi_k2": ["<|im_end|>"],
    "kimi_k25": ["<|im_end|>"],
    "gpt_oss": ["<|return|>", "<|call|>"],
}
# These take no dtype or stop tokens from `text_config`, which may describe the model that they
# were trained from. Another dtype would also change the fingerprint of their stored KV.
_DESCRIBED_AT_TOP = ("kimi_k25", "idefics3")


def resolve_model(model: Model, *, with_weights: bool = True) -> ModelSpec:
    """Without weights, a config is enough, and `source` may be the path of that file."""
    spec = read_model(model, with_weights=with_weights)
    if with_weights:
        fetch_with_bar(spec)
    return spec


def read_model(model: Model, *, with_weights: bool) -> ModelSpec:
    """Downloads only small files, so that an unsupported model fails before its weights do."""
    path, hub = find_config(
        model.source, model.revision, with_weights=with_weights, is_complete=_has_small_files
    )
    spec = _read_spec(model, path, hub)
    spec.draft = resolve_draft(model, spec, with_weights=with_weights)
    return spec


def _has_small_files(folder: Path) -> bool:
    """DeepSeek-V3.2's cached files may be from a release that did not fetch its chat format."""
    if read_json(folder / CONFIG).get("model_type") == "deepseek_v32":
        return any((folder / name).is_file() for name in (DEEPSEEK_ENCODING, CHAT_TEMPLATE))
    return has_tokenizer(folder)


def _read_spec(model: Model, path: Path, hub: HubSource | None) -> ModelSpec:
    folder, config = path.parent, read_config(path)
    try:
        architecture = parse_architecture(config)
    except SetupError as error:
        raise SetupError(f"{path}: {error}.") from None
    if (model.max_context or 0) > architecture.max_positions:
        raise SetupError(
            f"max_context is {model.max_context}, but {model.source} has only "
            f"{architecture.max_positions} positions."
        )
    max_context = model.max_context or architecture.max_positions
    architecture = without_idle_window(architecture, max_context)
    generation = read_json(folder / "generation_config.json", required=False)
    defaults, is_kimi = _generation_defaults(folder, generation), architecture.family == "kimi_k25"
    return ModelSpec(
        name=model.title,
        aliases=model.aliases,
        folder=str(folder.absolute()),
        hub=hub,
        architecture=architecture,
        dtype=_stored_dtype(config) if model.dtype == "auto" else model.dtype,
        int8=model.quantize == "int8",
        fp8_kv=model.kv_dtype == "fp8",
        deterministic=model.deterministic,
        max_context=max_context,
        stop_tokens=_stop_tokens(folder, config, generation),
        defaults=model.defaults.over(_KIMI_THINKING if is_kimi else defaults),
        instant_defaults=model.defaults.over(_KIMI_INSTANT) if is_kimi else None,
        random_weights=model.random_weights,
        chat_template=model.chat_template
        and read_template(model.chat_template, Path(), ("chat_template",)),
        tool_format=None if model.tool_format == "auto" else model.tool_format,
        image_hosts=model.image_hosts,
        warm_up=model.warm_up,
        result_shape=model.result_shape,
        targets=model.targets,
        price=model.price,
        protocol=PROTOCOL_VERSION,
        failover=model.failover,
        scaling=model.scaling,
    )


def fetch_with_bar(model: ModelSpec) -> None:
    console = Console(stderr=True)
    columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    title = TextColumn("Fetching {task.description}", markup=False)
    with Progress(
        title, *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:

        def show(done: int, total: int) -> None:
            if bar.tasks and bar.tasks[0].total != total:  # the model follows its draft
                bar.remove_task(bar.task_ids[0])
            if not bar.tasks:  # start at `done`, so that cached bytes do not inflate the speed
                bar.add_task(model.name, completed=done, total=total)
            bar.update(bar.task_ids[0], completed=done, total=total)

        fetch_model(model, show)


def _levels(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The config, and then its `text_config`, which alone has Qwen3.5's dtype and EOS token."""
    text = config.get("text_config")
    is_read = isinstance(text, dict) and config["model_type"] not in _DESCRIBED_AT_TOP
    return [config, config["text_config"]] if is_read else [config]


def _stored_dtype(config: dict[str, Any]) -> DType:
    given = (level.get(key) for level in _levels(config) for key in ("dtype", "torch_dtype"))
    stored = next(filter(None, given), None)
    return stored if stored in ("float16", "float32") else "bfloat16"


def _stop_tokens(folder: Path, config: dict[str, Any], generation: dict[str, Any]) -> list[int]:
    """Collects EOS tokens from three files, as any may be the only one to name a turn's end."""
    tokens = set()
    for given in (each.get("eos_token_id") for each in (*_levels(config), generation)):
        tokens |= set(given if isinstance(given, list) else [given])
    settings = read_json(folder / "tokenizer_config.json", required=False)
    name = settings.get("eos_token")
    names = [name.get("content") if isinstance(name, dict) else name]
    names += _TURN_ENDS.get(config["model_type"], [])
    added = read_json(folder / "tokenizer.json", required=False).get("added_tokens") or [
        token | {"id": int(number)}
        for number, token in settings.get("added_tokens_decoder", {}).items()
    ]
    tokens |= {token["id"] for token in added if token["content"] in names}
    return sorted(token for token in tokens if isinstance(token, int))


def _generation_defaults(folder: Path, generation: dict[str, Any]) -> SamplingOptions:
    given = generation | {"max_tokens": generation.get("max_new_tokens")}
    if generation.get("do_sample") is False:
        given["temperature"] = 0
    try:
        return msgspec.convert(given, SamplingOptions, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"{folder / 'generation_config.json'}: {error}.") from None
