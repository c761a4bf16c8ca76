"""Trains a small EAGLE-3 on a CPU: `python -m bench.drafts.train_eagle OUT --minutes 30`.

The target writes its own training text for half of the time, and the draft learns its logits for
the rest. The result is good enough to test acceptance with, and far from a published draft.
"""

import argparse
import random
import time
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.drafts.eagle import Eagle, target_states
from bench.drafts.prompts import KINDS, chat, prompts

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"

_HEAD_SIZE = 3072
_REPLY_TOKENS = 112
_WRITING_BATCH = 48
_TEMPERATURE = 0.6
_LEARNING_RATE = 2e-3
_GUESSES = 3
_FIRST_GUESS_SHARE = 0.5  # of the training time; one guess costs a third as much as three


class _Text(NamedTuple):
    tokens: Tensor
    states: Tensor  # the draft's input at each token
    outputs: Tensor  # the input of the target's head at each token


def _prompt_batches() -> Iterator[Tensor]:
    """Endless batches. The prompts of one are equally long, so that none needs padding."""
    tokenizer: Any = AutoTokenizer.from_pretrained(TARGET)
    chats = [chat(text) for kind in KINDS for text in prompts(kind, "train", held_out=False)]
    encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    by_length = {size: list(same) for size, same in groupby(sorted(encoded, key=len), len)}
    while True:
        yield torch.tensor(random.choices(by_length[len(random.choice(encoded))], k=_WRITING_BATCH))


@torch.no_grad()
def _write(target: Any, new: Tensor) -> list[_Text]:
    """Samples a reply to each prompt, and keeps the target's states on the way."""
    cache, steps = None, []
    for _ in range(_REPLY_TOKENS + 1):
        result = target(new, cache=cache, output_hidden_states=True, logits_to_keep=1)
        cache, hidden = result.cache, result.hidden_states
        steps.append((new, target_states(hidden), hidden[-1]))
        logits, ids = result.logits[:, -1].topk(20)
        new = ids.gather(1, (logits / _TEMPERATURE).softmax(-1).multinomial(1))
    columns = (torch.cat(parts, 1) for parts in zip(*steps, strict=True))
    return [_Text(*row) for row in zip(*columns, strict=True)]


def _new_draft(target: Any, texts: list[_Text]) -> Eagle:
    kept = ("hidden_size", "head_dim", "vocab_size", "rms_norm_eps", "max_position_embeddings")
    eagle = Eagle(
        {name: getattr(target.config, name) for name in kept}
        | {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"}
        | {"num_hidden_layers": 1, "num_attention_heads": 6, "num_key_value_heads": 2}
        | {"intermediate_size": 1024, "hidden_act": "silu", "rope_theta": 10000.0}
        | {"draft_vocab_size": _HEAD_SIZE, "tie_word_embeddings": False, "torch_dtype": "bfloat16"}
    )
    counts = torch.cat([text.tokens for text in texts]).bincount(minlength=len(eagle.t2d))
    frequent = counts.argsort(descending=True, stable=True)[:_HEAD_SIZE].sort().values
    eagle.d2t, eagle.t2d[frequent] = frequent - torch.arange(_HEAD_SIZE), True
    # The head stays the target's, since there is too little text to learn a better one.
    eagle.lm_head.requires_grad_(False).weight.copy_(target.lm_head.weight[frequent])
    eagle.norm.load_state_dict(target.model.norm.state_dict())
    return eagle


def _train(eagle: Eagle, target: Any, texts: list[_Text], seconds: float) -> None:
    # The states' channels differ in size by orders of magnitude. They are scaled for training, and
    # `fc` absorbs the scales afterwards. The first token's state is an outlier, and is left out.
    scales = torch.stack([text.states[1:].square().mean(0) for text in texts]).mean(0).rsqrt()
    optimizer = torch.optim.AdamW(eagle.parameters(), betas=(0.9, 0.95), fused=True)
    began, step, hits = time.monotonic(), 0, []
    while (progress := (time.monotonic() - began) / seconds) < 1:
        step += 1
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(step / 50, 1 - progress)
        guesses = 1 if progress < _FIRST_GUESS_SHARE else _GUESSES
        for text in random.sample(texts, 2):
            embedded = target.get_input_embeddings()(text.tokens)
            logits = eagle(text.states[None] * scales, embedded[None], guesses)
            wanted = eagle.lm_head(text.outputs[-_REPLY_TOKENS:]).softmax(-1)
            guessed = [
                each[0].roll(guess + 1, 0)[-_REPLY_TOKENS:] for guess, each in enumerate(logits)
            ]
            losses = [torch.nn.functional.cross_entropy(each, wanted) for each in guessed]
            torch.stack(losses).mean().backward()
            hits.append((guessed[0].argmax(-1) == wanted.argmax(-1)).float().mean())
        torch.nn.utils.clip_grad_norm_(eagle.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        if step % 100 == 0:
            share = torch.stack(hits[-200:]).mean()
            print(f"Step {step}: {share:.0%} of first guesses match the target's", flush=True)
    eagle.fc.weight.data *= scales


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder to write the draft to")
    parser.add_argument("--minutes", type=float, default=30)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)  # fails now, and not after the training
    half = 30 * options.minutes
    target = AutoModelForCausalLM.from_pretrained(TARGET, dtype="float32").requires_grad_(False)
    began, batches, texts = time.monotonic(), _prompt_batches(), list[_Text]()
    while not texts or time.monotonic() - began < half:
        texts += _write(target, next(batches))
        print(f"The target has written {len(texts) * _REPLY_TOKENS} tokens", flush=True)
    eagle = _new_draft(target, texts)
    _train(eagle, target, texts, half)
    eagle.save(options.out)


if __name__ == "__main__":
    main()
