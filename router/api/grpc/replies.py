"""Builds gRPC chat replies, whole and streamed."""

from dataclasses import asdict, dataclass

from baton.v1 import inference_pb2 as pb
from baton.vocabulary.base import Vocabulary
from router.request import Call, Delta, Usage

_FINISHES = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}


@dataclass(frozen=True)
class GrpcReply:
    request: str
    model: str
    tokenizer: Vocabulary
    has_running_usage: bool = False

    def whole(self, choices: list[Delta], usage: Usage) -> pb.ChatResponse:
        return pb.ChatResponse(
            id=self.request,
            model=self.model,
            choices=map(self._choice, choices),
            usage=asdict(usage),
            prompt_token_ids=choices[0].prompt,
        )

    def chunk(self, deltas: list[Delta], usage: Usage | None) -> pb.ChatChunk | None:
        """Returns None if the deltas are empty, as when a token ends inside a character."""
        if not (changed := list(filter(_has_output, deltas))):
            return None
        return pb.ChatChunk(
            id=self.request,
            model=self.model,
            choices=map(self._delta, changed),
            usage=asdict(usage) if usage else None,
            prompt_token_ids=next((d.prompt for d in changed if d.prompt), None),
        )

    def _choice(self, delta: Delta) -> pb.Choice:
        message = pb.Message(
            role=pb.ROLE_ASSISTANT,
            content=[pb.Part(text=delta.text)] if delta.text else [],
            reasoning=delta.reasoning,
            tool_calls=[pb.ToolCall(**_call(call)) for call in delta.calls],
        )
        return pb.Choice(message=message, **self._common(delta))

    def _delta(self, delta: Delta) -> pb.ChoiceDelta:
        calls = [pb.ToolCallDelta(index=call.index, **_call(call)) for call in delta.calls]
        return pb.ChoiceDelta(
            reasoning=delta.reasoning, text=delta.text, tool_calls=calls, **self._common(delta)
        )

    def _common(self, delta: Delta) -> dict:
        positions = [
            pb.Position(
                chosen=self._logprob(token, found.chosen),
                top=[self._logprob(*other) for other in found.top],
            )
            for token, found in delta.logprobs
        ]
        return {
            "index": delta.choice,
            "logprobs": positions,
            "finish_reason": _FINISHES[delta.finish],
            "stop": delta.stop,
            "token_ids": delta.tokens,
        }

    def _logprob(self, token: int, logprob: float) -> pb.TokenLogprob:
        return pb.TokenLogprob(token=token, piece=self.tokenizer.piece(token), logprob=logprob)


def _has_output(d: Delta) -> bool:
    return any((d.reasoning, d.text, d.calls, d.logprobs, d.tokens, d.finish))


def _call(call: Call) -> dict:
    return {"id": call.id, "name": call.name, "arguments": call.arguments, "custom": call.is_custom}
