"""Finds a model, on disk or on the hub, and reads what the cluster must know about it."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from baton.errors import SetupError
from baton.families import parse_architecture
from baton.folder import WEIGHT_INDEX, read_json, weight_files
from baton.specs import DType, ModelSpec, SamplingOptions
from cluster.config import Model, as_folder, expand

_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?")
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "tiktoken.model",
    "preprocessor_config.json",
    "processor_config.json",
    WEIGHT_INDEX,
]
_TOKENIZER_FILES = ("tokenizer.json", "tiktoken.model")

# From Kimi K2.5's model card. Its config holds only library defaults.
_KIMI_THINKING = SamplingOptions(temperature=1.0, top_p=0.95)
_KIMI_INSTANT = SamplingOptions(temperature=0.6, top_p=0.95)


def resolve_model(model: Model, *, with_weights: bool = True) -> ModelSpec:
    """Without weights, a config is enough: `source` may even be that file."""
    path = expand(model.source)
    if with_weights or not os.path.isfile(path):  # noqa: PTH113, since this never raises
        path = _find_folder(model, with_weights) / "config.json"
    folder, config = path.parent, read_json(path)
    try:
        architecture = parse_architecture(config)
    except SetupError as error:
        raise SetupError(f"{path}: {error}.") from None
    if (model.max_context or 0) > architecture.max_positions:
        raise SetupError(
            f"max_context is {model.max_context}, but {model.source} has only "
            f"{architecture.max_positions} positions."
        )
    generation = read_json(folder / "generation_config.json", required=False)
    defaults, is_kimi = _generation_defaults(folder, generation), architecture.family == "kimi_k25"
    return ModelSpec(
        name=model.title,
        aliases=model.aliases,
        folder=str(folder.absolute()),
        architecture=architecture,
        dtype=_stored_dtype(config) if model.dtype == "auto" else model.dtype,
        fp8_kv=model.kv_dtype == "fp8",
        max_context=model.max_context or architecture.max_positions,
        stop_tokens=_stop_tokens(folder, config, generation),
        defaults=model.defaults.over(_KIMI_THINKING if is_kimi else defaults),
        instant_defaults=model.defaults.over(_KIMI_INSTANT) if is_kimi else None,
        random_weights=model.random_weights,
        image_hosts=model.image_hosts,
        result_shape=model.result_shape,
        targets=model.targets,
        price=model.price,
        failover=model.failover,
        scaling=model.scaling,
    )


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _TOKENIZER_FILES)


def _find_folder(model: Model, with_weights: bool) -> Path:
    if folder := as_folder(expand(model.source)):
        return _checked(folder, model, with_weights)
    if not _HUB_ID.fullmatch(model.source):
        raise SetupError(f"The model {model.source} is neither a folder nor a hub id.")
    # The cache comes first, so that a model which was served once starts without a network.
    with suppress(SetupError, OSError, ValueError):
        return _checked(_download(model, _SMALL_FILES, offline=True), model, with_weights)
    try:
        folder = _download(model, _SMALL_FILES)
        if with_weights and not model.random_weights:
            parse_architecture(read_json(folder / "config.json"))  # before gigabytes are fetched
            _download(model, ["model.safetensors", "model-*.safetensors"])
    except GatedRepoError:
        reason = "it is gated. Accept its terms on the hub and set HF_TOKEN"
    except RevisionNotFoundError:
        reason = f"it has no revision {model.revision}"
    except RepositoryNotFoundError:
        reason = "there is no such folder, and the hub has no such model (or it needs HF_TOKEN)"
    except SetupError as error:
        reason = str(error).rstrip(".")
    except Exception as error:  # the hub's client passes on its HTTP library's errors too
        detail = (str(error).strip().splitlines() or [repr(error)])[0].rstrip(".")
        reason = f"it is not a folder, not in the cache, and the hub did not supply it ({detail})"
    else:
        return _checked(folder, model, with_weights)
    raise SetupError(f"Cannot get the model {model.source}: {reason}.")


def _download(model: Model, patterns: list[str], *, offline: bool = False) -> Path:
    return Path(
        snapshot_download(
            model.source, revision=model.revision, allow_patterns=patterns, local_files_only=offline
        )
    )


def _checked(folder: Path, model: Model, with_weights: bool) -> Path:
    if not (folder / "config.json").is_file():
        raise SetupError(f"{folder} is not a model folder: it has no config.json.")
    if with_weights and not has_tokenizer(folder):
        raise SetupError(
            f"{folder} is not a model folder: it has no {' or '.join(_TOKENIZER_FILES)}."
        )
    if with_weights and not model.random_weights:
        weight_files(folder)
    return folder


def _stored_dtype(config: dict[str, Any]) -> DType:
    stored = config.get("dtype") or config.get("torch_dtype")
    return stored if stored in ("float16", "float32") else "bfloat16"


def _stop_tokens(folder: Path, config: dict[str, Any], generation: dict[str, Any]) -> list[int]:
    """Each of three files may be the only one to name the token that ends a turn."""
    tokens = set()
    for given in (config.get("eos_token_id"), generation.get("eos_token_id")):
        tokens |= set(given if isinstance(given, list) else [given])
    settings = read_json(folder / "tokenizer_config.json", required=False)
    name = settings.get("eos_token")
    names = [name.get("content") if isinstance(name, dict) else name]
    if config["model_type"] in ("kimi_k2", "kimi_k25"):
        names.append("<|im_end|>")  # K2.5 ends its turns with it, though no file says so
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
