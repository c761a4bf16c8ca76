"""Fields of other servers that would change a reply and are not implemented here.

To ignore one would give a wrong result with status 200, so it gets a 400 that names it. They are
not fields of the bodies, and so stay out of the published schemas.
"""

from typing import Any, NamedTuple

import msgspec

from router.errors import invalid

_OFF: tuple[Any, ...] = (False, "", [], {})


class Refused(NamedTuple):
    why: str
    neutral: tuple[Any, ...] = _OFF  # values that change nothing, beside null


class Refusals:
    """The unsupported fields of one body type. A dotted name is a key inside an object."""

    def __init__(self, fields: dict[str, Refused]) -> None:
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


def refuse(why: str, *names: str, neutral: tuple[Any, ...] = _OFF) -> dict[str, Refused]:
    return dict.fromkeys(names, Refused(why, neutral))


_SHARED = (
    refuse("beam search is not supported", "use_beam_search")
    | refuse("beam search is not supported", "length_penalty", neutral=(1,))
    | refuse("prompts are never truncated; shorten it before sending it", "truncate_prompt_tokens")
    | refuse("log-probabilities of the prompt are not supported", "prompt_logprobs", neutral=())
    | refuse("it is not supported; use `top_logprobs`", "logprob_token_ids")
    | refuse("embeddings are not supported as input", "prompt_embeds")
    | refuse("it is not supported; use `stop`", "stop_regex")
    | refuse("it is not supported; use a penalty", "repetition_detection.max_pattern_size")
    | refuse("LoRA adapters are not supported; serve the merged weights instead", "lora_path")
    | refuse("sessions hold no text here; send the whole conversation", "session_params")
    | refuse("watermarks are not supported", "watermarking", "watermark")
    | refuse(
        "custom logits processors are not supported",
        *("logits_processors", "custom_logit_processor", "vllm_xargs"),
    )
    | refuse(
        "it is not supported; use `tools` or a grammar",
        *("structural_tag", "structured_outputs.structural_tag"),
    )
    | refuse(
        "JSON's spacing cannot be set; use a grammar",
        "guided_whitespace_pattern",
        "structured_outputs.whitespace_pattern",
        "structured_outputs.disable_any_whitespace",
    )
    | refuse(
        "put `additionalProperties: false` in the schema instead",
        "structured_outputs.disable_additional_properties",
    )
    | refuse(
        "images are prepared only as the model's own configuration says",
        *("mm_processor_kwargs", "media_io_kwargs", "images_config"),
        *("max_dynamic_patch", "min_dynamic_patch"),
    )
    | refuse(
        "replies cannot include this",
        *("return_hidden_states", "return_routed_experts", "return_sampling_mask"),
        *("return_meta_info", "return_flat_raw_output_top_logprobs"),
        *("return_flat_raw_sampling_mask", "return_weight_versions"),
        *("return_cached_tokens_details", "return_spec_tokens_details"),
    )
    | refuse(
        "it is not supported; use `return_token_ids`",
        *("return_prompt_text", "return_prompt_token_ids"),
        *("return_input_ids_in_sglext", "return_output_ids_in_sglext"),
        "stream_options.include_internal_content",
    )
)

CHAT_REFUSALS = Refusals(
    _SHARED
    | refuse("replies are only text", "audio")
    | refuse("replies are only text", "modalities", neutral=(["text"], []))
    # An empty object turns the search on.
    | refuse("the server runs no tools; declare a function", "web_search_options", neutral=(False,))
    | refuse("no moderation model is served", "moderation")
    | refuse("ask for the length in the prompt instead", "verbosity", neutral=("medium", ""))
    | refuse("a template is set in the cluster file, not by a request", "chat_template")
    | refuse("send token ids as the `prompt` of /v1/completions", "input_ids")
    | refuse("only /v1/completions echoes its prompt", "echo")
    | refuse("reasoning always comes in a field of its own", "separate_reasoning", neutral=(True,))
    | refuse("it is not supported", "task")
)

COMPLETION_REFUSALS = Refusals(
    _SHARED
    | refuse("it is not supported", "suffix")
    | refuse("only a chat has reasoning to limit", "thinking_token_budget", neutral=(-1,))
)
