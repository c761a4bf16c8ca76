"""A real in-process cluster whose model generates what a test scripts, if the grammar allows it."""

import json
from pathlib import Path

from msgspec.structs import replace

from baton.vocabulary.load import load_vocabulary
from cluster.config import Model
from cluster.planning.models import resolve_model
from engine.runner.model_runner import samples_of
from tests.router.fixtures import IDS, byte_kimi
from tests.support.kimi import write_tiny_kimi
from tests.support.rig import Rig, group

NAME = "@cf/test/kimi"


def write_agent_kimi(folder):
    """A tiny Kimi with its real chat format, vision, and about one token for each byte."""
    write_tiny_kimi(folder)
    (folder / "tokenizer.json").unlink()
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "eos_token_id": IDS["<|im_end|>"],
        "media_placeholder_token_id": IDS["<|media_pad|>"],
    }
    (folder / "config.json").write_text(json.dumps(config))
    byte_kimi(resolve_model(Model(source=str(folder)), with_weights=False), folder)
    return resolve_model(Model(source=str(folder), name=NAME, aliases=["kimi"], max_context=8192))


def kimi_says(text="", *calls, reasoning=None, first=0):
    """Each call is a name and its arguments. With thinking off, leave `reasoning` out."""
    spelled = "".join(
        f"<|tool_call_begin|>functions.{name}:{number}<|tool_call_argument_begin|>"
        f"{given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)}"
        "<|tool_call_end|>"
        for number, (name, given) in enumerate(calls, first)
    )
    section = f"<|tool_calls_section_begin|>{spelled}<|tool_calls_section_end|>" if calls else ""
    return ("" if reasoning is None else f"{reasoning}</think>") + text + section


class ScriptedRig(Rig):
    """`say` sets what every later request generates. `prompts` logs each prompt's text.

    Warm-ups are not requests, and are logged apart.
    """

    def __init__(self, spec, settings=None, **decode):
        sizes = {"kv_blocks": 1024}
        decode = {"draft_tokens": 8} | decode  # so that every parser meets several tokens at once
        groups = group(spec, "prefill", **sizes), group(spec, "decode", **sizes | decode)
        super().__init__(*groups, **settings or {})
        self._spec, self._vocabulary = spec, load_vocabulary(Path(spec.folder))
        self._script, self.prompts, self.submits, self.warm_ups = [], [], [], []

    def say(self, text):
        self._script = [*self._vocabulary.encode(text), self._spec.stop_tokens[-1]]

    def say_nothing(self):
        """Leaves later replies to the model."""
        self._script = []

    async def __aenter__(self):
        await super().__aenter__()
        run, submit = self.decode.runner.run, self.decode.scheduler.submit

        def steered(spans):
            for sample in samples_of(spans):
                for token in self._script[sample.position - sample.prompt_length :][:1]:
                    bias = sample.sampling.logit_bias
                    sample.sampling = replace(sample.sampling, logit_bias={token: 1000} | bias)
            return run(spans)

        def logged(request, *rest):
            if request.is_warm_up:
                self.warm_ups.append(request)
                return submit(request, *rest)
            text = b"".join(map(self._vocabulary.piece, request.tokens))
            self.prompts.append(text.decode(errors="replace"))
            self.submits.append(request)
            return submit(request, *rest)

        self.decode.runner.run, self.decode.scheduler.submit = steered, logged
        return self
