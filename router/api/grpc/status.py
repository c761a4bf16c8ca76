"""Maps request errors to gRPC status codes and trailers."""

from urllib.parse import quote

import grpc
from grpc import StatusCode

from router.errors import Problem, RequestError

_BY_HTTP_STATUS = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    405: StatusCode.UNIMPLEMENTED,
    408: StatusCode.CANCELLED,
    409: StatusCode.FAILED_PRECONDITION,
    413: StatusCode.RESOURCE_EXHAUSTED,
    422: StatusCode.ALREADY_EXISTS,
    429: StatusCode.RESOURCE_EXHAUSTED,
    500: StatusCode.INTERNAL,
    503: StatusCode.UNAVAILABLE,
}
_CODES = {problem: _BY_HTTP_STATUS.get(problem.status, StatusCode.UNKNOWN) for problem in Problem}
_CODES |= {Problem.NO_MODEL: StatusCode.NOT_FOUND, Problem.TOO_LONG: StatusCode.OUT_OF_RANGE}
_CODES |= {Problem.TIMED_OUT: StatusCode.DEADLINE_EXCEEDED}
# Clients drop trailers over 8 KiB, and percent-encoding can triple a message's size.
_MESSAGE_BYTES, _FIELD_CHARACTERS = 2000, 200


async def abort(context: grpc.aio.ServicerContext, error: RequestError, request_id: str) -> None:
    """Sends the id as a trailer, since clients never retry a call that got initial metadata."""
    message = error.message.encode()[:_MESSAGE_BYTES].decode(errors="ignore")
    trailers = ("x-request-id", request_id), *_trailers(error)
    await context.abort(_CODES[error.problem], message, trailers)


def _trailers(error: RequestError) -> tuple[tuple[str, str], ...]:
    trailers = {"x-baton-error": error.problem.code}
    if error.field:
        trailers["x-baton-field"] = quote(error.field, safe="[]")[:_FIELD_CHARACTERS]
    if error.retry_after:
        trailers["retry-after"] = str(error.retry_after)
    return tuple(trailers.items())
