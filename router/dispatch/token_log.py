"""The router's record of a request's output. Pure: tokens in, text deltas out."""

from collections import deque
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from baton.messages import Finish, Logprobs, Submit, Tokens
from router.chat.replies.output_processor import OutputProcessor
from router.errors import Problem, RequestError
from router.request import Delta, FinishReason

Outcome: TypeAlias = Literal["completed", "aborted", "failed"]


@dataclass
class _Choice:
    processor: OutputProcessor
    min_tokens: int
    # An echo's readers find the prompt's end by counting back over the tokens that they asked for.
    scores_stop: bool
    tokens: list[int] = field(default_factory=list)
    finish: FinishReason | None = None
    # A logprob is held back until its token's text is sent, or it could reveal a stop string.
    logprobs: deque[tuple[int, int, Logprobs]] = field(default_factory=deque)

    def add(self, token: int, found: Logprobs | None, finish: Finish | None, delta: Delta) -> None:
        processor, content = self.processor, self.processor.content
        self.tokens.append(token)
        content.may_stop = len(self.tokens) > self.min_tokens
        if finish != "stop" or content.includes_stop:
            processor.push(token, delta, is_stop=finish == "stop")
        if found and (finish != "stop" or content.includes_stop or self.scores_stop):
            self.logprobs.append((content.reach, token, found))
        if finish:
            processor.end(delta)
        shown = content.reach if content.stopped and self.scores_stop else content.sent
        while self.logprobs and self.logprobs[0][0] <= shown:
            delta.logprobs.append(self.logprobs.popleft()[1:])
        if content.stopped:
            self.finish = "stop"
        else:
            self.finish = "tool_calls" if finish == "stop" and processor.has_called else finish
        delta.finish, delta.stop = self.finish, content.stopped


class TokenLog:
    """Keeps every token that a request has generated, so that any worker can resume it."""

    def __init__(
        self,
        submit: Submit,
        processors: list[OutputProcessor],
        *,
        lists_tokens: bool = False,
        may_cut_format: bool = False,
        scores_stop: bool = False,
    ) -> None:
        min_tokens = submit.restrictions.min_tokens if submit.restrictions else 0
        self.choices = [_Choice(processor, min_tokens, scores_stop) for processor in processors]
        self.error: RequestError | None = None
        self.journal: list[Tokens] | None = None  # if set, it gets each notice that is added
        self._prompt, self._unfinished = submit.tokens, len(processors)
        self._lists_tokens, self._may_cut_format = lists_tokens, may_cut_format
        self._deltas: dict[int, Delta] = {}

    @property
    def ended(self) -> bool:
        return self._unfinished == 0

    @property
    def generated(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    @property
    def outcome(self) -> Outcome:
        if self.error:
            return "failed"
        return "completed" if all(choice.finish for choice in self.choices) else "aborted"

    def take_deltas(self) -> list[Delta]:
        """Returns the output since the last call, merged into at most one delta per choice."""
        deltas, self._deltas = self._deltas, {}
        return list(deltas.values())

    def end(self, error: RequestError | None = None) -> None:
        """Marks the request as failed, or without `error` as aborted, unless it has ended."""
        if not self.ended:
            self._unfinished, self.error = 0, error

    def append(self, notice: Tokens) -> int:
        """Returns the number of tokens added. A notice for the wrong position is dropped."""
        choice = self.choices[notice.choice]
        if choice.finish or notice.position != len(choice.tokens):
            return 0
        if self.journal is not None:
            self.journal.append(notice)
        delta = self._deltas.setdefault(notice.choice, Delta(notice.choice))
        for index, token in enumerate(notice.tokens):
            finish = notice.finish if index == len(notice.tokens) - 1 else None
            choice.add(token, notice.logprobs[index] if notice.logprobs else None, finish, delta)
            if cause := self._violation(choice):
                choice.finish = delta.finish = delta.stop = None
                self.end(RequestError(Problem.INVALID, f"The model's reply is invalid: {cause}."))
                break
            if choice.finish:
                self._unfinished -= 1
                break
        if self._lists_tokens:
            delta.tokens += choice.tokens[notice.position :]
            if not notice.position:
                delta.prompt = self._prompt
        return len(choice.tokens) - notice.position

    def skip(self, choice: int) -> None:
        """Finishes a choice without output."""
        self.choices[choice].finish, self._unfinished = "length", self._unfinished - 1
        prompt = self._prompt if self._lists_tokens else None
        self._deltas[choice] = Delta(choice, finish="length", prompt=prompt)

    def _violation(self, choice: _Choice) -> str | None:
        """A tool call is checked as soon as it ends, since a client may run it mid-reply."""
        processor = choice.processor
        is_cut = processor.content.stopped and self._may_cut_format
        if is_cut or choice.finish in (None, "length"):
            return processor.invalid_call
        return processor.violation()


def request_of(attempt_id: str) -> str:
    """An attempt's id is its request's id, with ".N" appended after the first attempt."""
    return attempt_id.partition(".")[0]
