"""Which guesses are worth a row in a step, and which were right. Pure.

A guess is kept only if it equals the token that was drawn in its place, so output never changes.
"""

from heapq import heapify, heappop, heappush

from baton.specs import BLOCK_TOKENS, blocks_for
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.calibration import Calibration
from engine.scheduler.plan import Draft, Drafter, Sampled, Span
from engine.scheduler.sequence import Sequence

# Where steps overlap, a stream must sit one out to learn what its guesses gave.
_WORTH_A_REST = 2


class Speculator:
    def __init__(self, drafter: Drafter, calibration: Calibration, pool: BlockPool) -> None:
        self.drafter, self._calibration, self._pool = drafter, calibration, pool
        self.tried = self.accepted = 0

    def choose(
        self, streams: list[Sequence], rows: int, *, looks_ahead: bool
    ) -> dict[Sequence, list[int] | None]:
        """The guesses that share `rows`, with room made for them. None tells a stream to rest."""
        if rows <= 0 or not streams:
            return {}
        guesses = dict(zip(streams, self.drafter.guess(streams, rows), strict=True))
        guesses = {s: _allowed(s, guess) for s, guess in guesses.items() if guess.tokens}
        counts = self._paying(streams, guesses, rows)
        chosen: dict[Sequence, list[int] | None] = {}
        for stream, count in counts.items():
            tokens, chances = guesses[stream]
            if looks_ahead and sum(chances[:count]) < _WORTH_A_REST:
                continue
            if stream.drawing:
                chosen[stream] = None
            elif count := self._make_room(stream, count, spare=len(streams)):
                chosen[stream] = tokens[:count]
                self.tried += count
        return chosen

    def _paying(
        self, streams: list[Sequence], guesses: dict[Sequence, Draft], rows: int
    ) -> dict[Sequence, int]:
        """Takes the best rows first, for as long as each raises the step's tokens per second.

        So a lone stream, whose step mostly reads weights, tries unlikely guesses, and a full
        batch tries only those that are nearly sure.
        """
        rates, counts = self._calibration.rates, dict[Sequence, int]()
        tokens = float(len(streams))
        seconds = rates.step_seconds(len(streams), sum(stream.planned for stream in streams))

        def offer(stream: Sequence, index: int) -> tuple[float, int, float, float, Sequence]:
            chance = guesses[stream].chances[index]
            cost = rates.seconds_per_decode + rates.seconds_per_pair * stream.planned
            return cost / chance, stream.arrival, chance, cost, stream

        offers = [offer(stream, 0) for stream, guess in guesses.items() if guess.tokens]
        heapify(offers)
        while offers and rows:
            price, _, chance, cost, stream = heappop(offers)
            if price >= seconds / tokens:
                break
            tokens, seconds, rows = tokens + chance, seconds + cost, rows - 1
            counts[stream] = count = counts.get(stream, 0) + 1
            if count < len(guesses[stream].tokens):
                heappush(offers, offer(stream, count))
        return counts

    def _make_room(self, stream: Sequence, count: int, spare: int) -> int:
        """How many guesses fit. It leaves `spare` blocks, so that they preempt nobody."""
        pool, missing = self._pool, blocks_for(stream.length + count) - len(stream.blocks)
        if 0 < missing <= pool.size - pool.in_use - spare:
            stream.blocks.extend(pool.take(missing) or ())
        return min(count, len(stream.blocks) * BLOCK_TOKENS - stream.length)


def _allowed(stream: Sequence, guess: Draft) -> Draft:
    """The output's last token needs no row, since nothing is drawn after it."""
    submit = stream.submit
    stops = (index for index, token in enumerate(guess.tokens) if token in submit.stop_tokens)
    count = min(next(stops, len(guess.tokens)), submit.max_tokens - stream.generated - 1)
    return Draft(guess.tokens[:count], guess.chances[:count])


def answers(spans: list[Span], drawn: list[Sampled]) -> list[Sampled]:
    """Takes a result for each pick, and gives one for each span."""
    remaining = iter(drawn)
    return [_verified(span, [next(remaining) for _ in span.picks]) for span in spans]


def _verified(span: Span, drawn: list[Sampled]) -> Sampled:
    if not span.checks:
        return drawn[0] if drawn else Sampled()
    result = drawn[0]
    for guess, following in zip(span.tokens[-len(span.checks) :], drawn[1:], strict=True):
        # If a grammar's failure there is real, the next step meets it again.
        if result.tokens[-1] != guess or following.failure is not None:
            break
        result.tokens += following.tokens
        result.logprobs += following.logprobs
    return result
