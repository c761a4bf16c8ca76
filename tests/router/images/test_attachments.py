"""An unreadable attachment is refused if it is new, and replaced by a note if it is history."""

import pytest
from PIL import Image

from router.chat.prompt_encoder import PromptEncoder
from router.errors import RequestError
from router.images import processor
from router.request import Chat, ImagePart, UnreadablePart, past_call
from tests.router.fixtures import spell
from tests.support.images import data_url, noise, saved

ANSWER = {"role": "assistant", "content": "Seen."}
CALL = {"role": "assistant", "content": "", "tool_calls": [past_call("c", "read", "{}")]}
UNUSABLE = "[An image was left out here: it is broken, too large, or not a PNG"
UNREADABLE = {
    "pdf": (UnreadablePart("a PDF", "it"), "[A PDF was left out here: this model cannot read it."),
    "truncated": (ImagePart(data_url(saved(noise(64, 64))[:5000]), "it"), UNUSABLE),
    "svg": (ImagePart(data_url(b"<svg/>"), "it"), UNUSABLE),
    "huge": (ImagePart(data_url(saved(Image.new("1", (9000, 9000)))[:60]), "it"), UNUSABLE),
    "path": (ImagePart("picture.png", "it"), UNUSABLE),
    "unfetched": (ImagePart("http://127.0.0.1/a", "it"), "here: it could not be fetched."),
}


def message(role, *parts):
    return {"role": role, "content": list(parts)}


def image(seed=0):
    return ImagePart(data_url(noise(28, 28, seed)), f"image {seed}")


def encode(encoder, *messages, **fields):
    return encoder.encode(Chat(list(messages), **fields), "messages")


@pytest.mark.parametrize("kind", UNREADABLE)
def test_only_what_the_user_has_just_sent_is_refused(byte_spec, kind):
    encoder, (part, note) = PromptEncoder(byte_spec), UNREADABLE[kind]
    sent, more = message("user", "See", part), message("user", "Never mind", image())
    for messages in (
        [sent],
        [more, ANSWER, sent, message("system", "Late")],
        [message("system", part)],
    ):
        with pytest.raises(RequestError, match="Invalid `it`"):
            encode(encoder, *messages)
    with pytest.raises(RequestError, match="Invalid `it`"):
        encode(encoder, sent, ANSWER, continues=True)

    result = message("tool", part) | {"tool_call_id": "c"}
    for messages in ([sent, more], [sent, ANSWER, more], [more, CALL, result]):
        prompt = encode(encoder, *messages)
        assert note in spell(encoder, prompt.tokens)
        (kept,) = prompt.images
        assert kept.pixels == noise(28, 28).tobytes()
        assert prompt.tokens[kept.start] == byte_spec.architecture.vision.token
        later = encode(encoder, *messages, CALL, message("tool", part))
        assert later.tokens[: len(prompt.tokens)] == prompt.tokens


def test_a_text_model_is_told_of_an_earlier_image(tiny):
    encoder = PromptEncoder(tiny)
    prompt = encode(encoder, message("user", image()), ANSWER, message("user", "And?"))
    assert "left out here: this model reads only text" in spell(encoder, prompt.tokens)
    assert prompt.images == []


@pytest.mark.parametrize(("name", "limit"), [("MAX_IMAGES", 6), ("MAX_REQUEST_PIXELS", 6 * 28**2)])
def test_old_images_make_room_in_steps_so_that_most_turns_stay_cached(
    byte_spec, monkeypatch, name, limit
):
    monkeypatch.setattr(processor, name, limit)
    encoder, history, before, counts, misses = PromptEncoder(byte_spec), [], [], [], []
    for turn in range(12):
        history += [message("user", image(turn))]
        prompt = encode(encoder, *history)
        assert prompt.images[-1].pixels == noise(28, 28, turn).tobytes()
        counts.append(len(prompt.images))
        if prompt.tokens[: len(before)] != before:
            misses.append(turn)
        before = prompt.tokens
        history += [ANSWER]
    assert (counts, misses) == ([1, 2, 3, 4, 5, 6, 3, 4, 5, 6, 3, 4], [6, 10])

    seven = list(map(image, range(7)))
    assert len(encode(encoder, *history, message("tool", *seven)).images) == 6
    with pytest.raises(RequestError, match="`image 6`: too many"):
        encode(encoder, *history, message("user", *seven))
