"""Request fields of other servers that would change a reply, and that Baton does not implement.

Ignoring one would give a wrong result with status 200, so it gets a 400 that names it. They are not
fields of the body Structs, which keeps them out of the published schemas.
"""

from typing import Any, NamedTuple

import msgspec

from router.errors import invalid

_OFF: tuple[Any, ...] = (False, "", [], {})


class Rejection(NamedTuple):
    why: str
    neutral: tuple[Any, ...] = _OFF  # values that change nothing and are accepted, as null is


class UnsupportedFields:
    """The unsupported fields of one body type. A dotted name is a key inside an object."""

    def __init__(self, fields: dict[str, Rejection]) -> None:
        self.fields = fields
        names = dict.fromkeys(field.partition(".")[0] for field in fields)
        kind = msgspec.defstruct("Unsupported", [(n, Any, None) for n in names], omit_defaults=True)
        self._decoder = msgspec.json.Decoder(kind)

    def check(self, data: bytes | memoryview) -> None:
        if not (given := msgspec.to_builtins(self._decoder.decode(data))):
            return
        for field, (why, neutral) in self.fields.items():
            value = given
            for key in field.split("."):
                value = value.get(key) if isinstance(value, dict) else None
            if value is not None and value not in neutral:
                raise invalid(field, why)


def reject(why: str, *names: str, neutral: tuple[Any, ...] = _OFF) -> dict[str, Rejection]:
    return dict.fromkeys(names, Rejection(why, neutral))


_SHARED = (
    reject("beam search is not supported", "use_beam_search")
    | reject("beam search is not supported", "length_penalty", neutral=(1,))
    | reject("prompts are never truncated; shorten it before sending it", "truncate_prompt_tokens")
    | reject("it is not supported; use `top_logprobs`", "logprob_token_ids")
    | reject("embeddings are not supported as input", "prompt_embeds")
    | reject("it is not supported; use `stop`", "stop_regex")
    | reject("it is not supported; use a penalty", "repetition_detection.max_pattern_size")
    | reject("LoRA adapters are not supported; serve the merged weights instead", "lora_path")
    | reject("sessions hold no text here; send the whole conversation", "session_params")
    | reject("watermarks are not supported", "watermarking", "watermark")
    | reject(
        "custom logits processors are not supported",
        *("logits_processors", "custom_logit_processor", "vllm_xargs"),
    )
    | reject(
        "it is not supported; use `tools` or a grammar",
        *("structural_tag", "structured_outputs.structural_tag"),
    )
    | reject(
        "JSON's spacing cannot be set; use a grammar",
        "guided_whitespace_pattern",
        "structured_outputs.whitespace_pattern",
        "structured_outputs.disable_any_whitespace",
    )
    | reject(
        "put `additionalProperties: false` in the schema instead",
        "structured_outputs.disable_additional_properties",
    )
    | reject(
        "images are prepared only as the model's own configuration says",
        *("mm_processor_kwargs", "media_io_kwargs", "images_config"),
        *("max_dynamic_patch", "min_dynamic_patch"),
    )
    | reject(
        "replies cannot include this",
        *("return_hidden_states", "return_routed_experts", "return_sampling_mask"),
        *("return_meta_info", "return_flat_raw_output_top_logprobs"),
        *("return_flat_raw_sampling_mask", "return_weight_versions"),
        *("return_cached_tokens_details", "return_spec_tokens_details"),
    )
    | reject(
        "it is not supported; use `return_token_ids`",
        *("return_prompt_text", "return_prompt_token_ids"),
        *("return_input_ids_in_sglext", "return_output_ids_in_sglext"),
        "stream_options.include_internal_content",
    )
)

CHAT_UNSUPPORTED = UnsupportedFields(
    _SHARED
    | reject("replies are only text", "audio")
    | reject("replies are only text", "modalities", neutral=(["text"], []))
    # An empty object turns the search on.
    | reject("the server runs no tools; declare a function", "web_search_options", neutral=(False,))
    | reject("no moderation model is served", "moderation")
    | reject("ask for the length in the prompt instead", "verbosity", neutral=("medium", ""))
    | reject("a template is set in the cluster file, not by a request", "chat_template")
    | reject("send token ids as the `prompt` of /v1/completions", "input_ids")
    | reject("only /v1/completions echoes its prompt", "echo")
    | reject("reasoning always comes in a field of its own", "separate_reasoning", neutral=(True,))
    | reject("it is not supported", "task")
)

COMPLETION_UNSUPPORTED = UnsupportedFields(
    _SHARED
    | reject("it is not supported", "suffix")
    | reject("only a chat has reasoning to limit", "thinking_token_budget", neutral=(-1,))
)
