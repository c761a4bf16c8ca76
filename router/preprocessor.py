"""Turns a request into a worker's input: tokens, images, block hashes, grammar and sampling."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from baton.blocks import BLOCK_TOKENS, CHECKPOINT_TOKENS
from baton.hashing import cache_scope, root_hash, scoped_image
from baton.messages import Image, Sampling, Submit
from baton.restrictions import Restrictions
from baton.specs import ModelSpec, SamplingOptions
from router.chat.detokenizer import detokenize
from router.chat.hash_cache import HashCache
from router.chat.next_turn import NextTurnEncoder, Reply
from router.chat.prompt_encoder import Prompt, PromptEncoder
from router.chat.replies.reply_spec import ReplySpec
from router.chat.restrictions import RestrictionsBuilder
from router.errors import ContextOverflow, invalid
from router.images.attachments import Attachments
from router.images.fetch import drop_fetched, fetch_images, is_remote
from router.limits import MAX_PROMPT_LOGPROBS
from router.memory import shown_cost
from router.request import Chat, Request
from router.thread_pool import ThreadPools
from router.thread_pool.checkpoints import checked

_Result = TypeVar("_Result")

# Warm-ups take threads and memory under this name, which no account can have, and so use up
# no account's share.
WARM_UP_ACCOUNT = "\0warm-ups"
_SUPPRESSED = -10_000.0  # with this logit bias, a token is sampled only if a grammar forces it


@dataclass
class Preprocessed:
    tokens: list[int]
    images: list[Image]
    hashes: dict[bytes, list[bytes]]  # by fingerprint, as workers differ during a rolling update
    reply_spec: ReplySpec
    restrictions: Restrictions | None
    # Other sessions with this system prompt and these tools begin with the same tokens, so a model
    # with a state keeps a checkpoint there. It is 0 for a model without one.
    shared_tokens: int
    for_warm_up: Prompt | None  # if the next turn may need one
    shown_bytes: int  # the memory for what the reply shows of the prompt


class Preprocessor:
    def __init__(self, spec: ModelSpec, thread_pools: ThreadPools) -> None:
        self._spec, self._thread_pools = spec, thread_pools
        self.encoder, self._hashes = PromptEncoder(spec), HashCache()
        self._restrictions = RestrictionsBuilder(self.encoder.tokenizer, spec.stop_tokens)
        self._next_turns = NextTurnEncoder(self.encoder)
        self._has_state = spec.state is not None

    def validate(self, request: Request) -> None:
        """Makes the checks that need no tokenizing."""
        self.encoder.check_ids(list(request.logit_bias), "logit_bias")
        self.encoder.check_ids(request.stop_tokens, "stop_token_ids")
        self.encoder.check_ids(request.allowed_tokens, "allowed_token_ids")
        if request.min_tokens:
            cap, context = self._options(request).max_tokens, self._spec.max_context
            most = context if cap is None else min(cap, context)
            if request.min_tokens > most:
                raise invalid("min_tokens", f"it is over `max_tokens` or the context ({most})")

    async def fetch_images(self, request: Request) -> None:
        """Downloads the images that have an http(s) URL. `tokenize` and `run` free the files."""
        chat, hosts = request.prompt, self._spec.image_hosts
        if not (isinstance(chat, Chat) and chat.images):
            return
        if attachments := await self._in_turn(request, partial(self._to_fetch, chat)):
            request.size += await fetch_images(chat, attachments, hosts, request.caller.account)

    async def tokenize(self, request: Request) -> list[int]:
        job = partial(self._tokenize, request, request.caller.account)
        return (await self._in_turn(request, job)).tokens

    async def run(self, request: Request, fingerprints: set[bytes], limit: int) -> Preprocessed:
        """The prompt and a token of output must fit in `limit`. Images must have been fetched."""
        return await self._in_turn(request, partial(self._run, request, fingerprints, limit))

    async def check(self, request: Request, prompts: list[str | list[int]], limit: int) -> int:
        """Refuses a list as `run` would any of its prompts. Returns their `shown_bytes`."""
        return await self._in_turn(request, partial(self._check, request, prompts, limit))

    def make_submit(self, name: str, request: Request, prompt: Preprocessed) -> Submit:
        """The block hashes depend on the worker, so each attempt fills them in."""
        room, grammar = self._spec.max_context - len(prompt.tokens), prompt.reply_spec.grammar
        most = min(room, self._options(request).max_tokens or room)
        eos = () if request.ignore_eos and not grammar else self._spec.stop_tokens
        messages = request.prompt.messages if isinstance(request.prompt, Chat) else []
        return Submit(
            request=name,
            tokens=prompt.tokens,
            root=b"",
            hashes=[],
            images=prompt.images,
            # The token is discarded if none is wanted. It lets a worker treat all requests alike.
            max_tokens=1 if request.is_prompt_only else most,
            choices=request.choices,
            stop_tokens=frozenset((*eos, *request.stop_tokens)),
            sampling=self._sampling(request, prompt),
            grammar=grammar,
            restrictions=prompt.restrictions,
            prompt_logprobs=request.prompt_logprobs,
            shared_tokens=prompt.shared_tokens,
            in_tool_loop=bool(messages) and messages[-1]["role"] == "tool",
            may_queue=request.may_queue,
            is_background=request.is_background,
        )

    async def warm_up(
        self, finished: Submit, prompt: Prompt, reply: Reply, scope: str, fingerprint: bytes
    ) -> Submit | None:
        """Returns a prefill of the start of the next turn, if the template rewrites its history."""
        job = partial(self._warm_up, finished, prompt, reply, scope, fingerprint)
        return await self._thread_pools.background.run(job, WARM_UP_ACCOUNT)

    def _warm_up(
        self, finished: Submit, prompt: Prompt, reply: Reply, scope: str, fingerprint: bytes
    ) -> Submit | None:
        if not (following := self._next_turns.encode(prompt, reply, scope)):
            return None
        unit = CHECKPOINT_TOKENS if self._has_state else BLOCK_TOKENS
        tokens = following.tokens[: len(following.tokens) // unit * unit]
        images = [image for image in following.images if image.start < len(tokens)]
        root, account = root_hash(fingerprint, scope), scope.partition("\0")[0]
        return Submit(
            request=f"{finished.request}/warm-up",
            tokens=tokens,
            root=root,
            owner=root_hash(fingerprint, account),
            hashes=self._hashes.get(root, tokens, images, account),
            images=images,
            max_tokens=0,
            shared_tokens=finished.shared_tokens,
            sessions=finished.sessions,
            is_background=True,
            is_warm_up=True,
        )

    async def _in_turn(self, request: Request, job: Callable[[], _Result]) -> _Result:
        pools = self._thread_pools
        pool = pools.background if request.is_background else pools.interactive
        try:
            return await pool.run(job, request.caller.account, request.size)
        finally:
            if isinstance(request.prompt, Chat):
                drop_fetched(request.prompt)

    def _to_fetch(self, chat: Chat) -> Attachments | None:
        has_urls = any(map(is_remote, checked(chat.images)))
        return self.encoder.media.attachments(chat) if has_urls else None

    def _run(self, request: Request, fingerprints: set[bytes], limit: int) -> Preprocessed:
        scope = cache_scope(request.caller.account, request.salt)
        prompt = self._tokenize_within(request, scope, limit)
        tokens, images = prompt.tokens, [scoped_image(image, scope) for image in prompt.images]
        _check_logprobs(request, len(tokens))
        hashes = {
            f: self._hashes.get(root_hash(f, scope), tokens, images, request.caller.account)
            for f in fingerprints
        }
        reply_spec = self.encoder.reply_spec(request, prompt)
        restrictions = self._restrictions.build(request, prompt.think_state, reply_spec)
        shared = 0
        if self._has_state and isinstance(request.prompt, Chat):
            shared = self.encoder.shared_tokens(request.prompt, tokens, scope)
        for_warm_up = replace(prompt, images=images) if self._may_warm_up(request) else None
        shown = self._shown_bytes(request, tokens)
        return Preprocessed(
            tokens, images, hashes, reply_spec, restrictions, shared, for_warm_up, shown
        )

    def _check(self, request: Request, prompts: list[str | list[int]], limit: int) -> int:
        count = shown = 0
        for index, prompt in enumerate(checked(prompts)):
            own = replace(request, prompt=prompt, prompt_field=f"prompt[{index}]")
            tokens = self._tokenize_within(own, "", limit).tokens
            _check_logprobs(request, count := count + len(tokens))
            shown += self._shown_bytes(request, tokens)
        return shown

    def _shown_bytes(self, request: Request, tokens: list[int]) -> int:
        """Every choice repeats what is shown, so a small body can ask for a very large reply."""
        text = len(detokenize(self.encoder.tokenizer, tokens)) if request.echoes else 0
        logprobs, ids = _count_logprobs(request, len(tokens)), len(tokens) * request.lists_tokens
        return shown_cost(logprobs, text * request.choices, ids * request.choices)

    def _tokenize_within(self, request: Request, scope: str, limit: int) -> Prompt:
        prompt = self._tokenize(request, scope, limit)
        if not prompt.tokens:
            raise invalid(request.prompt_field, "it has no tokens")
        if len(prompt.tokens) + (not request.is_prompt_only) > limit:
            raise ContextOverflow(request.prompt_field, limit, len(prompt.tokens))
        return prompt

    def _may_warm_up(self, request: Request) -> bool:
        """With several choices, or a message to continue, the next turn's history is unknown."""
        is_turn = isinstance(request.prompt, Chat) and not request.prompt.continues
        is_awaited = request.choices == 1 and not request.is_background
        return self._spec.warm_up and self.encoder.reasons and is_turn and is_awaited

    def _tokenize(self, request: Request, scope: str, limit: int | None = None) -> Prompt:
        prompt, field, adds = request.prompt, request.prompt_field, request.adds_special_tokens
        return self.encoder.encode(prompt, field, scope, limit=limit, adds_special_tokens=adds)

    def _options(self, request: Request) -> SamplingOptions:
        is_instant = isinstance(request.prompt, Chat) and request.prompt.is_instant
        instant_defaults = self._spec.instant_defaults if is_instant else None
        return request.options.over(instant_defaults or self._spec.defaults)

    def _sampling(self, request: Request, prompt: Preprocessed) -> Sampling:
        options = self._options(request).given()
        options.pop("max_tokens", None)
        seed = secrets.randbits(64) if request.seed is None else request.seed % 2**64
        unwanted = set(prompt.reply_spec.suppressed)
        if request.ignore_eos and prompt.reply_spec.grammar:
            unwanted.update(self._spec.stop_tokens)
        bias = request.logit_bias | dict.fromkeys(unwanted - set(request.stop_tokens), _SUPPRESSED)
        return Sampling(seed=seed, logit_bias=bias, logprobs=request.logprobs, **options)


def _count_logprobs(request: Request, prompt_tokens: int) -> int:
    if request.prompt_logprobs is None:
        return 0
    return prompt_tokens * (1 + request.prompt_logprobs) * request.choices


def _check_logprobs(request: Request, prompt_tokens: int) -> None:
    if (count := _count_logprobs(request, prompt_tokens)) > MAX_PROMPT_LOGPROBS:
        complaint = (
            f"a reply has at most {MAX_PROMPT_LOGPROBS:,} log-probabilities of prompts, counted as "
            f"tokens x (1 + alternatives) x `n`, and this one would have {count:,} or more"
        )
        raise invalid("logprobs" if request.echoes else "prompt_logprobs", complaint)
