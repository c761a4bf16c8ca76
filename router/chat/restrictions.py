"""Translates `min_tokens`, bad words and thinking budgets into token ids for the scheduler."""

from collections import defaultdict
from functools import cache
from itertools import combinations

from baton.restrictions import Restrictions, ThinkingBudget
from baton.vocabulary.base import Vocabulary
from router.chat.bad_words import BadWordIndex
from router.chat.prompts.template_probe import THINK, THINK_END
from router.chat.replies.reasoning_parser import ThinkState
from router.chat.replies.reply_spec import ReplySpec
from router.chat.replies.syntax import ReasoningTokens
from router.request import Chat, Request
from router.thread_pool.checkpoints import checked

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_BEGIN, _END = THINK.encode(), THINK_END.encode()


class RestrictionsBuilder:
    def __init__(self, tokenizer: Vocabulary, stop_tokens: list[int]) -> None:
        self._tokenizer, self._stop_tokens = tokenizer, frozenset(stop_tokens)
        # Each table is built when first needed. `cached_property` would hold a lock meanwhile.
        self._tokens_by_piece = cache(self._find_tokens_by_piece)
        self._word_index = cache(lambda: BadWordIndex(self._tokens_by_piece()))
        self._pieces_of_markers = cache(self._find_pieces_of_markers)
        self._partial_tokens = cache(self._find_partial_tokens)

    def build(
        self, request: Request, think_state: ThinkState, reply_spec: ReplySpec
    ) -> Restrictions | None:
        """Returns None for an unrestricted request, so that its decode steps do no extra work."""
        own_stops = frozenset(request.stop_tokens if reply_spec.grammar else ())
        result = Restrictions(
            min_tokens=request.min_tokens,
            allowed_tokens=frozenset(request.allowed_tokens),
            bad_words=self._word_index().find(request.bad_words) if request.bad_words else None,
            own_stop_tokens=own_stops - self._stop_tokens,
            thinking_budget=self._budget(request, think_state, reply_spec.reasoning),
        )
        return None if result == Restrictions() else result

    def _budget(
        self, request: Request, think_state: ThinkState, markers: ReasoningTokens | None
    ) -> ThinkingBudget | None:
        chat = request.prompt if isinstance(request.prompt, Chat) else Chat([])
        may_open = think_state is ThinkState.POSSIBLE and not chat.is_instant
        if (limit := request.reasoning_limit) is None or not (think_state.is_open or may_open):
            return None
        header = markers.header.encode() if markers else b""
        if markers:
            closing, pieces = [markers.end], dict.fromkeys((markers.end, *markers.other_ends), _END)
            pieces |= dict.fromkeys(self._tokens_by_piece().get(b"\n", ()), b"\n")
            pieces |= {} if markers.begin is None else {markers.begin: _BEGIN}
            pieces |= self._pieces_of(header)
        else:
            closing, pieces = self._tokenizer.encode(THINK_END), self._pieces_of_markers()
        return ThinkingBudget(
            tokens=limit,
            begin=None if think_state.is_open else header or _BEGIN,
            end=_END,
            closing=closing,
            pieces=pieces,
            partial_tokens=self._partial_tokens(),
        )

    def _pieces_of(self, text: bytes) -> dict[int, bytes]:
        """The tokens that are part of `text`, however the model splits it."""
        parts = (text[start:end] for start, end in combinations(range(len(text) + 1), 2))
        return {token: part for part in parts for token in self._tokens_by_piece().get(part, ())}

    def _find_tokens_by_piece(self) -> dict[bytes, list[int]]:
        found = defaultdict(list)
        for token in checked(range(self._tokenizer.size)):
            found[self._tokenizer.piece(token)].append(token)
        return dict(found)

    def _find_pieces_of_markers(self) -> dict[int, bytes]:
        """The tokens that can contain part of a `<think>` tag that is not a special token."""
        return {
            token: piece
            for piece, tokens in checked(self._tokens_by_piece().items())
            if b"<" in piece or b">" in piece or piece in _END or piece == b"\n"
            for token in tokens
        }

    def _find_partial_tokens(self) -> dict[int, int]:
        tokens = checked(range(self._tokenizer.size))
        return {t: missing for t in tokens if (missing := _missing_bytes(self._tokenizer.piece(t)))}


def _missing_bytes(piece: bytes) -> int:
    """How many bytes the last UTF-8 character lacks, or -len(piece) if the piece begins none."""
    if not (begun := piece.rstrip(_CONTINUATION_BYTES)):
        return -len(piece)
    needed = sum(begun[-1] >= first for first in (0xC0, 0xE0, 0xF0))
    return max(0, needed - (len(piece) - len(begun)))
