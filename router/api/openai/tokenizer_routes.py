"""The handlers of vLLM's tokenizer routes, with which a client needs no tokenizer of its own."""

from functools import partial

from msgspec import UNSET, Struct, UnsetType
from starlette.requests import Request as HttpRequest

from router.api.http.parsing import parse, read_query, read_request, run_parser
from router.api.http.uploads import read_bytes
from router.api.openai.bodies import TokenizeBody
from router.api.openai.replies import token_names
from router.chat.detokenizer import detokenize as text_of
from router.service import Service


class TokenIds(Struct):
    tokens: list[int]
    count: int
    token_strs: list[str] | UnsetType = UNSET


class DetokenizeBody(Struct):
    tokens: list[int]
    model: str | None = None


class TokenText(Struct):
    prompt: str


class TokenizerQuery(Struct):
    model: str | None = None


class TokenizerInfo(Struct):
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    chat_template: str | None


async def tokenize(service: Service, http: HttpRequest) -> TokenIds:
    """The token ids of `messages`, or of a raw `prompt`."""
    pool = service.thread_pools.interactive
    body, request = await read_request(http, TokenizeBody, TokenizeBody.request, pool)
    model = service.model(body.model)
    tokens = await model.tokenize(request)
    result = TokenIds(tokens, len(tokens))
    if body.return_token_strs:
        names = partial(token_names, model.encoder.tokenizer, tokens)
        result.token_strs = await pool.run(names, request.caller.account, request.size)
    return result


async def detokenize(service: Service, http: HttpRequest) -> TokenText:
    """The text of token ids, with special tokens written out."""
    data = await read_bytes(http, is_decoded_at_once=True)

    def convert() -> TokenText:
        body = parse(data, DetokenizeBody)
        encoder = service.model(body.model).encoder
        encoder.check_ids(body.tokens, "tokens")
        return TokenText(text_of(encoder.tokenizer, body.tokens).decode(errors="replace"))

    return await run_parser(http, convert, len(data), service.thread_pools.interactive)


async def get_tokenizer_info(service: Service, http: HttpRequest) -> TokenizerInfo:
    """A model's special tokens and chat template."""
    template = service.model(read_query(http, TokenizerQuery).model).encoder.template
    bos, eos, pad = map(template.tokens.get, ("bos_token", "eos_token", "pad_token"))
    return TokenizerInfo(bos, eos, pad, template.default_source)
