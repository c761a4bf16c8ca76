"""Measures the pauses between sessions' turns, and tells workers how long to keep a history. Pure.

A pause runs from a reply's end to the arrival of the turn that extends it. That turn is known by
the reply's anchor, a block hash near the end of its prompt, or else by the session's name. Workers
report both, so a turn counts even if it comes through another router.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from weakref import WeakSet

from baton.blocks import BLOCK_TOKENS
from baton.hashing import anchor_block, root_hash
from baton.messages import Command, Keep, KVEvents, NextTurn, Release, Submit
from router.dispatch.request_state import RequestState
from router.dispatch.token_log import request_of
from router.placement.returns import Absence, ReturnTimes
from router.placement.view import WorkerView

_MAX_REPLIES = 32_768  # of all accounts; the one with most forgets its oldest
_MAX_ACCOUNTS = 1024
# An account's latest replies count however old they are. Others count for `_MEMORY_SECONDS`.
_MIN_REPLIES, _MEMORY_SECONDS = 512, 7200


@dataclass(eq=False, slots=True)
class _Reply:
    request: str
    anchor: bytes
    next_turn: NextTurn
    sessions: dict[bytes, float]  # as in `Submit`, with the wall time at which the reply ended
    calls_tool: bool
    workers: list[str]  # that hold its history
    times: ReturnTimes
    pause: Absence


@dataclass
class _Account:
    """One account's use of one model. Nothing that is measured crosses accounts."""

    replies: deque[_Reply] = field(default_factory=deque)
    # By whether the reply calls a tool, and whether its request was itself a later turn.
    times: defaultdict[tuple[bool, bool], ReturnTimes] = field(
        default_factory=lambda: defaultdict(ReturnTimes)
    )


class Keeping:
    def __init__(
        self,
        workers: Mapping[str, WorkerView],
        requests: Mapping[str, RequestState],
        send: Callable[[str, Command], None],
    ) -> None:
        self._workers, self._requests, self._send = workers, requests, send
        self._accounts: dict[tuple[str, str], _Account] = {}  # the most recently active last
        self._num_replies = 0
        # These three have the replies whose pauses are open. No two accounts share a key.
        self._by_anchor: dict[bytes, _Reply] = {}
        self._by_session: dict[bytes, _Reply] = {}
        self._by_request: dict[str, _Reply] = {}
        self._later_turns = WeakSet[RequestState]()
        self._resumed: list[tuple[str, _Reply]] = []  # with the next turn's request id

    def arrive(self, state: RequestState, now: float) -> None:
        if not _is_turn(state):
            return
        for hashes in state.hashes.values():
            for anchor in filter(self._by_anchor.__contains__, hashes):
                if (found := self._by_anchor[anchor]).next_turn.matches(state.submit):
                    self._resume(found, state.id, now)
        for session in state.submit.sessions:
            if reply := self._ended_by_name(session):
                self._resume(reply, state.id, now)
        if account := self._accounts.get((state.routing.model, state.account)):
            state.submit.expects_keep = any(times.is_known for times in account.times.values())

    def observe(self, events: KVEvents, now: float) -> None:
        """Learns of the turns that other routers have placed."""
        for anchor, request in events.returned.items():
            request = request_of(request)
            state, reply = self._requests.get(request), self._by_anchor.get(anchor)
            if state and not reply:
                self._later_turns.add(state)
            elif reply and (not state or reply.next_turn.matches(state.submit)):
                self._resume(reply, request, now)
        if events.snapshot or not events.sessions:
            return
        for session, time in events.sessions.items():
            reply = self._ended_by_name(session)
            if reply and time > reply.sessions[session]:
                self._resume(reply, "", now)

    def finish(self, state: RequestState, now: float) -> None:
        """Takes a request whose reply is complete."""
        self.release_resumed()  # first, since a repeated prompt has the same anchor
        attempt, length = state.attempt, len(state.submit.tokens)
        worker, index = self._workers.get(attempt.decode), anchor_block(length)
        if not (worker and _is_turn(state)) or index < 0:
            return
        is_later_turn = state in self._later_turns
        if attempt.cached_tokens > index * BLOCK_TOKENS and not is_later_turn:
            return  # the anchor is in a prefix that unrelated prompts have too
        hashes = state.history(fingerprint := worker.info.fingerprint)
        if earlier := self._by_anchor.get(hashes[index]):  # the same prompt ran twice at once
            self._close(earlier)
        calls_tool = state.calls_tool or state.log.choices[0].finish == "tool_calls"
        account = self._account(state)
        times = account.times[calls_tool, is_later_turn]
        sessions = {key: at + now - state.arrived for key, at in state.submit.sessions.items()}
        workers = [name for name in (attempt.decode, attempt.prefill) if name]
        pause = times.begin(now)
        next_turn = NextTurn(frozenset(sessions), len(hashes) * BLOCK_TOKENS)
        anchor = hashes[index]
        reply = _Reply(state.id, anchor, next_turn, sessions, calls_tool, workers, times, pause)
        self._remember(account, reply)
        outlook, owner = times.outlook(now), root_hash(fingerprint, state.account)
        # The workers have held back their promotion, not knowing which kind of reply would come.
        is_owed = state.submit.expects_keep and (sessions or 2 * attempt.cached_tokens > length)
        hashes = hashes if outlook or is_owed else []
        self._tell(reply, Keep(anchor, owner, hashes, length, outlook, next_turn))

    def rewrite(self, warm_up: Submit, worker: str, now: float) -> None:
        """Keeps a completed warm-up's blocks in place of its reply's, for the next turn."""
        reply = self._by_request.get(warm_up.request.partition("/")[0])
        index = anchor_block(length := len(warm_up.tokens))
        if not reply or index < 0 or self._by_anchor.get(warm_up.hashes[index], reply) is not reply:
            return
        self._tell(reply, Release(reply.anchor))
        del self._by_anchor[reply.anchor]
        reply.anchor, reply.workers = warm_up.hashes[index], [worker]
        reply.next_turn = NextTurn(reply.next_turn.sessions, length)
        self._by_anchor[reply.anchor] = reply
        age = now - reply.pause.began
        outlook = [(until - age, rate) for until, rate in reply.times.outlook(now) if until > age]
        hashes = warm_up.hashes if outlook else []
        self._tell(
            reply, Keep(reply.anchor, warm_up.owner, hashes, length, outlook, reply.next_turn)
        )

    def release_resumed(self) -> None:
        """A turn may pull its history from a worker, which keeps it until the turn has started."""
        resumed, self._resumed = self._resumed, []
        for request, reply in resumed:
            state = self._requests.get(request)
            if state and not (state.attempt.started or state.log.ended):
                self._resumed.append((request, reply))
            elif reply.anchor not in self._by_anchor:
                self._tell(reply, Release(reply.anchor))

    def _ended_by_name(self, session: bytes) -> _Reply | None:
        """A template may rewrite a turn that has ended, anchor and all.

        But while a tool runs, a prompt without the anchor is a side request, such as for a title.
        """
        reply = self._by_session.get(session)
        return reply if reply and not reply.calls_tool else None

    def _tell(self, reply: _Reply, command: Keep | Release) -> None:
        for worker in filter(self._workers.__contains__, reply.workers):
            self._send(worker, command)

    def _resume(self, reply: _Reply, request: str, now: float) -> None:
        reply.times.end(reply.pause, now)
        self._close(reply)
        if state := self._requests.get(request):
            self._later_turns.add(state)
            self._resumed.append((request, reply))

    def _close(self, reply: _Reply) -> None:
        if self._by_request.get(reply.request) is reply:
            del self._by_request[reply.request]
        if self._by_anchor.get(reply.anchor) is reply:
            del self._by_anchor[reply.anchor]
        for session in reply.sessions:
            if self._by_session.get(session) is reply:
                del self._by_session[session]

    def _account(self, state: RequestState) -> _Account:
        accounts, key = self._accounts, (state.routing.model, state.account)
        accounts[key] = account = accounts.pop(key, None) or _Account()
        if len(accounts) > _MAX_ACCOUNTS:
            idlest = accounts.pop(next(iter(accounts)))
            while idlest.replies:
                self._forget_oldest(idlest)
        return account

    def _remember(self, account: _Account, reply: _Reply) -> None:
        self._by_anchor[reply.anchor] = self._by_request[reply.request] = reply
        self._by_session.update(dict.fromkeys(reply.sessions, reply))
        (replies := account.replies).append(reply)
        self._num_replies += 1
        earliest = reply.pause.began - _MEMORY_SECONDS
        while len(replies) > _MIN_REPLIES and replies[0].pause.began < earliest:
            self._forget_oldest(account)
        if self._num_replies > _MAX_REPLIES:
            self._forget_oldest(max(self._accounts.values(), key=lambda each: len(each.replies)))

    def _forget_oldest(self, account: _Account) -> None:
        reply = account.replies.popleft()
        reply.times.forget(reply.pause)
        self._close(reply)
        self._num_replies -= 1


def _is_turn(state: RequestState) -> bool:
    """A prompt that is scored could not use the blocks that were kept for it."""
    submit = state.submit
    replies = bool(submit.max_tokens) and not state.is_prompt_only
    is_chat = replies and submit.prompt_logprobs is None
    return state.routing.costs.keeps and is_chat and not state.is_background
