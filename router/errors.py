"""Why a request failed, in the terms of every API that the router speaks."""

from enum import Enum

_RETRY_AFTER_SECONDS = 2


class Problem(Enum):
    """HTTP status, Workers AI code, OpenAI type, OpenAI code."""

    INVALID = (400, 5006, "invalid_request_error", "invalid_value")
    NO_BODY = (400, 3003, "invalid_request_error", "missing_body")
    NO_MODEL = (400, 5007, "invalid_request_error", "model_not_found")
    TOO_LONG = (400, 5021, "invalid_request_error", "context_length_exceeded")
    NO_PREVIOUS = (400, 5006, "invalid_request_error", "previous_response_not_found")
    NO_KEY = (401, 10000, "authentication_error", "invalid_api_key")
    FORBIDDEN = (403, 10000, "permission_error", "forbidden")
    PRIVATE_MODEL = (403, 5018, "permission_error", "model_not_available")
    NO_BATCH = (404, 5504, "invalid_request_error", "batch_not_found")
    NO_SUCH_KEY = (404, 7003, "invalid_request_error", "key_not_found")
    NO_RESPONSE = (404, 5504, "invalid_request_error", "response_not_found")
    NO_FILE = (404, 5504, "invalid_request_error", "file_not_found")
    NO_ROUTE = (404, 7000, "invalid_request_error", "unknown_url")
    MALFORMED_MODEL = (404, 3042, "invalid_request_error", "invalid_model_name")
    NO_LORA = (405, 5005, "invalid_request_error", "lora_unsupported")
    WRONG_METHOD = (405, 7001, "invalid_request_error", "method_not_allowed")
    CANCELLED = (408, 3008, "invalid_request_error", "cancelled")
    TIMED_OUT = (408, 3007, "invalid_request_error", "request_timeout")
    UNFINISHED = (409, 5006, "invalid_request_error", "batch_not_finished")
    TOO_LARGE = (413, 3006, "invalid_request_error", "request_too_large")
    STORAGE_FULL = (413, 3006, "invalid_request_error", "storage_quota_exceeded")
    KEY_REUSED = (422, 5006, "invalid_request_error", "idempotency_key_reused")
    LIMITED = (429, 3021, "rate_limit_error", "rate_limit_exceeded")
    QUEUE_FULL = (429, 3036, "rate_limit_error", "queue_full")
    OVER_BUDGET = (429, 3036, "insufficient_quota", "insufficient_quota")
    BUSY = (429, 3040, "rate_limit_error", "capacity_exceeded")
    FAILED = (500, 5001, "server_error", "execution_failed")
    UNAVAILABLE = (503, 5001, "server_error", "no_worker")
    STOPPING = (503, 5001, "server_error", "router_stopping")
    NO_DATABASE = (503, 5001, "server_error", "database_unavailable")
    NO_HEAD = (503, 5001, "server_error", "head_unavailable")

    def __init__(self, status: int, number: int, kind: str, code: str) -> None:
        self.status, self.number, self.kind, self.code = status, number, kind, code


class RequestError(Exception):
    def __init__(
        self,
        problem: Problem,
        message: str,
        field: str | None = None,
        *,
        retry_after: int = _RETRY_AFTER_SECONDS,
    ) -> None:
        super().__init__(message)
        self.problem, self.message, self.field = problem, message, field
        self.retry_after = retry_after if problem.status in (429, 503) else None

    def renamed(self, fields: dict[str, str]) -> "RequestError":
        """Returns this error with the client's own name for the field, if `fields` has one."""
        if not (field := fields.get(self.field or "")):
            return self
        message = self.message.replace(f"`{self.field}`", f"`{field}`", 1)
        return RequestError(self.problem, message, field)


class WorkerLost(RequestError):
    def __init__(self, tries: int) -> None:
        message = f"{tries} workers were lost while serving this request, which may be the cause."
        super().__init__(Problem.FAILED, message)


class ContextOverflow(RequestError):
    """`tokens` is a lower bound where the prompt was refused before it was tokenized."""

    def __init__(self, field: str, limit: int, tokens: int, *, is_exact: bool = True) -> None:
        # These are OpenAI's words, from which clients parse both numbers.
        message = (
            f"This model's maximum context length is {limit} tokens. However, your {field} "
            f"resulted in {tokens} tokens{'' if is_exact else ' or more'}. "
            f"Please reduce the length of the {field}."
        )
        super().__init__(Problem.TOO_LONG, message, field)
        self.limit, self.tokens, self.is_exact = limit, tokens, is_exact


class TooManyCalls(RequestError):
    """HAProxy is told of it, and then refuses the key's excess requests by itself."""

    def __init__(self) -> None:
        super().__init__(Problem.BUSY, "The account's calls come too fast. Try again.")


class UnreadableContent(RequestError):
    """An attachment that the model cannot read. `what` is, for example, "a PDF" or "an image"."""

    def __init__(self, what: str, cause: RequestError) -> None:
        super().__init__(cause.problem, cause.message, cause.field)
        self.what = what


def invalid(field: str, complaint: str) -> RequestError:
    return RequestError(Problem.INVALID, f"Invalid `{field}`: {complaint}.", field)


def crashed() -> RequestError:
    return RequestError(Problem.FAILED, "The router failed; its log has the cause.")


def stopping() -> RequestError:
    return RequestError(Problem.STOPPING, "The router is stopping. Try again.")


def busy() -> RequestError:
    return RequestError(Problem.BUSY, "Capacity temporarily exceeded, please try again.")
