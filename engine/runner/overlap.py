"""Keeps a GPU busy between steps: the next is started before the last one's tokens are read.

A stream's next input is then still on the device, and goes from the sampler to the embedding
there. Grammar masks and penalties need it on the host, so only sampling waits for it, and their
work too is done while the model runs.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.device import DeviceEvent, upload
from engine.runner.model_runner import ModelRunner, picks_of
from engine.runner.sampler import PendingSample
from engine.scheduler.plan import Sampled, Span
from engine.scheduler.speculation import answers


class Ended(NamedTuple):
    results: list[Sampled]
    spans: list[Span]
    seconds: float  # on the device


@dataclass
class _Step:
    spans: list[Span]
    drawing: PendingSample | None
    start: DeviceEvent
    end: DeviceEvent


class Overlap:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self._device = runner, runner.kernels.device
        self._running: _Step | None = None

    def advance(self, spans: list[Span] | None) -> Ended | None:
        """Starts a step, unless given None, and then waits for the one before, if it had spans."""
        last, self._running = self._running, None
        places = {
            id(pick): place for place, pick in enumerate(picks_of(last.spans if last else []))
        }
        followers = [(span, places[id(span.after)]) for span in spans or () if span.after]
        start, logits = DeviceEvent(self._device), None
        if spans is not None:
            logits = self._runner.start(spans, self._carried(last, [p for _, p in followers]))

        ended, drawn = None, []
        if last:
            last.end.wait()
            drawn = last.drawing.results() if last.drawing else []
            seconds = last.end.seconds_since(last.start)
            ended = Ended(answers(last.spans, drawn), last.spans, seconds)
        for span, place in followers:
            if span.pick:
                span.pick.follow(drawn[place].tokens[0])

        if spans:
            drawing = self._runner.draw(spans, logits)
            self._running = _Step(spans, drawing, start, DeviceEvent(self._device))
        return ended

    def _carried(self, last: _Step | None, places: list[int]) -> Tensor | None:
        if not places:
            return None
        assert last and last.drawing
        return last.drawing.tokens[upload(torch.tensor(places), self._device)]
