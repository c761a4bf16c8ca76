"""One served model: from a request to a generation that a worker has accepted."""

import secrets
import time
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import partial

from baton.hashing import cache_scope, own_image, reusable_blocks, root_hash
from baton.messages import Image, Restrictions, Sampling, Submit
from baton.specs import BLOCK_TOKENS, GroupSpec, SamplingOptions
from router.accounts.limits import Limiter
from router.accounts.pools import Pools
from router.accounts.usage import Ledger, entry_for
from router.chat.hash_cache import HashCache
from router.chat.prompt_encoder import Prompt, PromptEncoder
from router.chat.replies.expect import Expectation
from router.chat.restrictions import Restrictor
from router.dispatch.request_state import ModelRouting, RequestState
from router.dispatch.timeline import Timeline
from router.dispatch.token_log import TokenLog
from router.errors import ContextOverflow, RequestError, busy, invalid
from router.fleet.fleet import Fleet, Generation
from router.placement.affinity import session_key
from router.placement.cost import CostModel
from router.placement.pins import PREFILL_HEADER
from router.placement.view import WorkerView
from router.request import Caller, Chat, Request
from router.telemetry.observer import Observer
from router.telemetry.record import Record
from router.thread_pool import ThreadPools

_SHUNNED = -10_000.0  # a bias that leaves a token only for when a grammar allows no other
# A small file can hold many pixels, and they are kept until its request ends.
MAX_HELD_PIXEL_BYTES = 2 << 30


@dataclass
class _Prompt:
    tokens: list[int]
    images: list[Image]
    hashes: dict[bytes, list[bytes]]  # by fingerprint: workers may differ while one is replaced
    expectation: Expectation
    restrictions: Restrictions | None


class Model:
    def __init__(
        self,
        groups: list[GroupSpec],
        fleet: Fleet,
        thread_pools: ThreadPools,
        limiter: Limiter,
        ledger: Ledger,
        observer: Observer,
    ) -> None:
        self.spec, self.pools, self.thread_pools = groups[0].model, Pools(groups), thread_pools
        self.encoder = PromptEncoder(self.spec)
        self._restrictor = Restrictor(self.encoder.tokenizer, self.spec.stop_tokens)
        self._fleet, self._limiter, self._ledger = fleet, limiter, ledger
        spec, most = self.spec, max(group.max_running + group.max_queued for group in groups)
        self.observer, tally = observer, observer.cluster_metrics.tallies[spec.name]
        self.rules = ModelRouting(
            spec.name, spec.edition, CostModel(spec.targets), spec.failover, most, tally
        )
        fleet.dispatcher.rules[spec.name] = self.rules
        self._names = HashCache()
        self.tool_schema_fallbacks = 0

    def workers(self, groups: Container[str]) -> list[WorkerView]:
        return self.rules.workers_of(self._fleet.workers.values(), groups)

    async def start(self, request: Request, record: Record) -> Generation:
        """Raises `RequestError` unless a decode worker takes the request."""
        account, record.model = request.caller.account, self.spec.name
        if not request.pin.decode:
            self.pools.check(account)
        self._check_settings(request)
        if request.is_background:
            return await self._place(request, await self._prepare(request), record)
        self._limiter.check(account)
        if self._fleet.dispatcher.refuses_unread(self.rules, account):
            raise busy()
        prompt = await self._prepare(request)
        await self._limiter.admit(account, len(prompt.tokens))
        try:
            return await self._place(request, prompt, record)
        except RequestError:
            self._limiter.charge(account, -1, -len(prompt.tokens))
            raise

    async def tokenize(self, request: Request) -> list[int]:
        await self._fetch_images(request)
        encode = partial(self._tokenize, request, request.caller.account)
        return (await self.thread_pools.people.run(encode, request.size)).tokens

    def _check_settings(self, request: Request) -> None:
        self.encoder.check_ids(list(request.logit_bias), "logit_bias")
        self.encoder.check_ids(request.stop_tokens, "stop_token_ids")
        self.encoder.check_ids(request.allowed_tokens, "allowed_token_ids")
        if request.min_tokens:
            most = min(self._options(request).max_tokens or 2**31, self.spec.max_context)
            if request.min_tokens > most:
                raise invalid("min_tokens", f"it is over `max_tokens` or the context ({most})")

    def _tokenize(self, request: Request, scope: str) -> Prompt:
        prompt = self.encoder.encode(request.prompt, request.prompt_field, scope)
        # The prompter goes first even then, since it refuses a text that is far too long.
        if isinstance(request.prompt, str) and not request.adds_special_tokens:
            return replace(prompt, tokens=self.encoder.tokenizer.encode(request.prompt))
        if isinstance(chat := request.prompt, Chat) and chat.variables.get("documents"):
            bare = replace(chat, variables=chat.variables | {"documents": None})
            if self.encoder.encode(bare, request.prompt_field, scope).tokens == prompt.tokens:
                complaint = "this model's chat template does not show them; put them in a message"
                raise invalid("documents", complaint)
        return prompt

    async def _place(self, request: Request, prompt: _Prompt, record: Record) -> Generation:
        self._check_room_for(prompt.images, request)
        pinned = self._pinned_groups(request, prompt)
        self.tool_schema_fallbacks += prompt.expectation.fallbacks
        sessions = (self._key(request, name) for name in (request.session, request.parent_session))
        readers = [prompt.expectation.reader() for _ in range(request.choices)]
        submit = self._submit(record.id, request, prompt)
        may_cut = bool(request.format and request.format.may_be_cut)
        record.ticket = ticket = RequestState(
            lifecycle=TokenLog(
                submit, readers, lists_tokens=request.lists_tokens, may_cut_format=may_cut
            ),
            rules=self.rules,
            account=request.caller.account,
            groups=self.pools.groups(request.caller.account) | pinned,
            hashes=prompt.hashes,
            home=self._fleet.sessions.home(*sessions),
            timeout=request.timeout,
            busy_threshold=request.busy_threshold,
            salt=request.salt,
            pin=request.pin,
            timeline=Timeline(self.rules.tally, record.arrived, is_timed=not request.is_background),
        )
        generation = self._fleet.begin(ticket, partial(self._ended, request.caller))
        generation.unenforced = prompt.expectation.unenforced
        try:
            await generation.admitted()
        except BaseException:
            generation.close()
            raise
        return generation

    def _pinned_groups(self, request: Request, prompt: _Prompt) -> frozenset[str]:
        groups = request.pin.groups(self._fleet.workers, self.spec.name)
        if request.pin.is_remote and not reusable_blocks(len(prompt.tokens)):
            complaint = f"a prompt needs over {BLOCK_TOKENS} tokens to have a block that can move"
            raise invalid(PREFILL_HEADER, complaint)
        return groups

    def _ended(self, caller: Caller, lifecycle: TokenLog) -> None:
        if lifecycle.submit.is_background:
            return  # it is billed together with its result
        if tokens := lifecycle.usage.completion_tokens:
            self.rules.costs.finished(tokens // lifecycle.submit.choices)
            self._limiter.charge(caller.account, 0, tokens)
        self._ledger.add(entry_for(lifecycle, self.spec, caller, time.time()))

    def _key(self, request: Request, session: str | None) -> bytes | None:
        return session_key(self.spec.name, request.caller.account, session) if session else None

    def _check_room_for(self, images: list[Image], request: Request) -> None:
        if images:
            held = (i for g in self._fleet.generations.values() for i in g.lifecycle.submit.images)
            most = MAX_HELD_PIXEL_BYTES // (2 if request.is_background else 1)
            if sum(len(image.pixels) for image in (*held, *images)) > most:
                raise busy()

    async def _fetch_images(self, request: Request) -> None:
        if isinstance(request.prompt, Chat):
            request.size += await self.encoder.media.fetch(request.prompt)

    async def _prepare(self, request: Request) -> _Prompt:
        await self._fetch_images(request)
        decoders, context = self.pools.decoders(request.caller.account), self.spec.max_context
        infos = [worker.info for worker in self.workers(decoders)]
        # A pool that was measured on a GPU may be smaller than was planned.
        room = max((info.blocks_total * BLOCK_TOKENS + 1 for info in infos), default=context)
        if request.is_background and {info.group for info in infos} != decoders:
            room = context  # it can wait for the group that is missing
        encode = partial(self._encode, request, {i.fingerprint for i in infos}, min(context, room))
        offload = (
            self.thread_pools.background if request.is_background else self.thread_pools.people
        )
        return await offload.run(encode, request.size)

    def _encode(self, request: Request, fingerprints: set[bytes], limit: int) -> _Prompt:
        scope = cache_scope(request.caller.account, request.salt)
        prompt = self._tokenize(request, scope)
        tokens, images = prompt.tokens, [own_image(image, scope) for image in prompt.images]
        if not tokens:
            raise invalid(request.prompt_field, "it has no tokens")
        if len(tokens) >= limit:
            raise ContextOverflow(request.prompt_field, limit, len(tokens))
        hashes = {f: self._names.of(root_hash(f, scope), tokens, images) for f in fingerprints}
        expectation = self.encoder.expect(request, prompt)
        restrictions = self._restrictor.of(request, prompt.thought, expectation)
        return _Prompt(tokens, images, hashes, expectation, restrictions)

    def _options(self, request: Request) -> SamplingOptions:
        is_instant = isinstance(request.prompt, Chat) and request.prompt.is_instant
        instant_defaults = self.spec.instant_defaults if is_instant else None
        return request.options.over(instant_defaults or self.spec.defaults)

    def _sampling(self, request: Request, prompt: _Prompt) -> Sampling:
        options = self._options(request).given()
        options.pop("max_tokens", None)
        seed = secrets.randbits(64) if request.seed is None else request.seed % 2**64
        shunned = list(prompt.expectation.barred)
        if request.ignore_eos and prompt.expectation.grammar:
            shunned += self.spec.stop_tokens
        bias = request.logit_bias | dict.fromkeys(set(shunned) - set(request.stop_tokens), _SHUNNED)
        return Sampling(seed=seed, logit_bias=bias, logprobs=request.logprobs, **options)

    def _submit(self, name: str, request: Request, prompt: _Prompt) -> Submit:
        """Its hashes depend on the worker, and are left to each attempt."""
        room, grammar = self.spec.max_context - len(prompt.tokens), prompt.expectation.grammar
        ends = () if request.ignore_eos and not grammar else self.spec.stop_tokens
        return Submit(
            request=name,
            tokens=prompt.tokens,
            root=b"",
            hashes=[],
            images=prompt.images,
            max_tokens=min(room, self._options(request).max_tokens or room),
            choices=request.choices,
            stop_tokens=frozenset((*ends, *request.stop_tokens)),
            sampling=self._sampling(request, prompt),
            grammar=grammar,
            restrictions=prompt.restrictions,
            sessions={key: time.time()} if (key := self._key(request, request.session)) else {},
            may_queue=request.may_queue,
            is_background=request.is_background,
        )
