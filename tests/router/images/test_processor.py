import json
import shutil

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image
from transformers import AutoTokenizer, Idefics3ImageProcessorPil, Idefics3Processor

from baton.errors import SetupError
from baton.hashing import image_digest
from router.chat.prompt_encoder import PromptEncoder
from router.images.moonvit import MoonVitImageProcessor
from tests.router.fixtures import MOONVIT, client, encode, spell
from tests.support.images import image_part, noise, saved, user

ROUTES = ["/tokenize", "/v1/chat/completions", "/client/v4/accounts/me/ai/run/tiny"]
DOT = image_part(noise(1, 1))


def header_only(width, height):
    """A file that gives its size, and cannot be decoded."""
    return image_part(saved(Image.new("1", (width, height)), compress_level=1)[:60])


@pytest.mark.parametrize(
    ("size", "resized", "grid", "tokens"),
    [
        ((1, 1), (1, 1), (2, 2), 1),
        ((224, 224), (224, 224), (16, 16), 64),
        ((640, 480), (640, 480), (36, 46), 414),
        ((1920, 1080), (1920, 1080), (78, 138), 2691),
        ((4000, 3000), (2073, 1554), (112, 150), 4200),
        ((10_000, 100), (7168, 71), (6, 512), 768),
        ((7168, 461), (7168, 461), (34, 512), 4352),
        ((1, 10_000), (1, 7168), (512, 2), 256),
    ],
)
def test_moonvit_shrinks_only_large_images_and_pads_with_black(size, resized, grid, tokens):
    processor = MoonVitImageProcessor(MOONVIT)
    (view,) = processor.tiles(Image.new("RGB", size, "white"), processor.resized(size), False)
    assert view.getbbox() == (0, 0, *resized)
    assert (view.height, view.width) == (grid[0] * 14, grid[1] * 14)
    assert processor.layout(size, False) == [tokens]


def test_moonvit_resizes_bicubically():
    original = noise(10_000, 10)
    processor = MoonVitImageProcessor(MOONVIT)
    (view,) = processor.tiles(original, processor.resized(original.size), False)
    expected = original.resize((7168, 7), Image.Resampling.BICUBIC)
    assert view.crop((0, 0, 7168, 7)).tobytes() == expected.tobytes()


def test_images_take_their_places_in_any_role_and_a_typed_placeholder_does_not(byte_spec):
    encoder, wide, tall = PromptEncoder(byte_spec), noise(56, 28), noise(28, 84)
    bare = {"type": "image_url", "image_url": image_part(tall)["image_url"]["url"]}
    prompt = encode(
        encoder, user("<|media_pad|>", image_part(wide), "x"), user(bare) | {"role": "tool"}
    )
    frame = "«<|media_begin|>»image«<|media_content|>»{}«<|media_end|>»\n".format
    text = spell(encoder, prompt.tokens)
    assert f"»<|media_pad|>{frame('«<|media_pad|>»' * 2)}x«" in text
    assert f"## Return of \n{frame('«<|media_pad|>»' * 3)}«<|im_end|>»" in text
    places = [image.start + row for image in prompt.images for row in range(image.length)]
    assert places == [at for at, token in enumerate(prompt.tokens) if token == MOONVIT.token]
    for image, original in zip(prompt.images, (wide, tall), strict=True):
        assert (image.width, image.height, image.pixels) == (*original.size, original.tobytes())
        assert image.digest == image_digest(*original.size, original.tobytes())
    raw = encoder.encode("<|media_pad|>", "prompt")
    assert (raw.tokens, raw.images) == ([MOONVIT.token], [])


@pytest.mark.parametrize(
    ("parts", "complaint"),
    [
        ([image_part(saved(noise(64, 64))[:5000])], "broken or truncated"),
        ([image_part(saved(noise(4, 4), "BMP"))], "unsupported image format"),
        ([image_part(b"<svg/>")], "unsupported image format"),
        ([image_part("data:image/png;base64,@@@é")], "not valid base64"),
        ([image_part("data:image/png;base64,")], "empty"),
        ([image_part("file:///picture.png")], "should look like `data:"),
        ([header_only(9000, 9000)], "too many pixels: the image is 9000x9000"),
        ([header_only(8000, 8000)] * 4 + [DOT], "too many pixels: a request's images"),
        ([DOT] * 129, "too many images"),
        ([{"type": "image_url"}], "needs `image_url`"),
        ([{"type": "video_url", "video_url": {"url": "data:,"}}], "'video_url' parts are not"),
        ([{"type": "input_audio"}], "'input_audio' parts are not"),
        ([{"type": "file"}], "'file' parts are not"),
    ],
)
async def test_a_bad_part_gets_a_400_that_names_it(byte_spec, parts, complaint):
    async with client(byte_spec) as http:
        for route in ROUTES:
            reply = await http.post(route, json={"messages": [user("a"), user("b", *parts)]})
            message = reply.json()["errors"][0]["message"]
            assert reply.status_code == 400
            assert f"`messages[1].content[{len(parts)}]`" in message
            assert complaint in message


async def test_a_text_model_refuses_images(tiny):
    async with client(tiny) as http:
        reply = await http.post(ROUTES[1], json={"messages": [user("a", DOT)]})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "messages[0].content[1]")
    assert "takes only text" in reply.json()["error"]["message"]


async def test_images_that_overflow_the_context_are_not_decoded(byte_spec):
    async with client(byte_spec) as http:
        for count, code in ((1, "invalid_value"), (2, "context_length_exceeded")):
            messages = [user(*[header_only(4000, 3000)] * count)]
            reply = await http.post(ROUTES[1], json={"messages": messages})
            assert reply.json()["error"]["code"] == code


async def test_a_template_that_drops_an_image_gives_a_400(tiny):
    shape = replace(tiny.architecture, vision=MOONVIT)
    async with client(replace(tiny, architecture=shape)) as http:
        reply = await http.post("/tokenize", json={"messages": [user(DOT)]})
    assert "placed 0 of their 1 images" in reply.json()["error"]["message"]


def with_settings(spec, folder, **changes):
    shutil.copytree(
        spec.folder, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors")
    )
    path = folder / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return replace(spec, folder=str(folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "detail", "changes"),
    [
        ([(640, 480)], "auto", {}),
        ([(301, 1203), (2500, 3)], "high", {}),
        ([(1, 1), (700, 333)], "low", {}),
        ([(90, 70)], None, {"size": {"longest_edge": 512}, "resample": 3}),
        ([(777, 1001)], None, {"size": {"longest_edge": 1100}}),
        ([(4000, 90)], None, {"size": {"longest_edge": 5000}}),
        ([(600, 100), (100, 50)], None, {"do_resize": False}),
        ([(600, 100)], None, {"do_image_splitting": False}),
    ],
)
def test_smolvlm_gets_the_tokens_and_pixels_of_transformers(
    smolvlm, tmp_path, sizes, detail, changes
):
    spec, originals = with_settings(smolvlm, tmp_path, **changes), [noise(*size) for size in sizes]
    parts = [image_part(original, detail=detail) for original in originals]
    rules = {"role": "system", "content": "Be brief."}
    prompt = encode(PromptEncoder(spec), rules, user(*parts, "What is", " this?"))

    tokenizer = AutoTokenizer.from_pretrained(spec.folder)
    oracle = Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(spec.folder), tokenizer, 64
    )
    messages = [rules, user(*[{"type": "image"}] * len(sizes), "What is", " this?")]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    options = {"do_image_splitting": False} if detail == "low" else {}
    expected = oracle(text=text, images=originals, **options)

    assert prompt.tokens == list(expected["input_ids"][0])
    places = [image.start + row for image in prompt.images for row in range(image.length)]
    assert places == list(np.flatnonzero(np.array(prompt.tokens) == oracle.image_token_id))
    for image, values in zip(prompt.images, expected["pixel_values"][0], strict=True):
        pixels = np.frombuffer(image.pixels, np.uint8).reshape(image.height, image.width, 3)
        assert np.abs((pixels.transpose(2, 0, 1) / 255 - 0.5) / 0.5 - values).max() < 1e-6


@pytest.mark.slow
def test_smolvlms_template_is_given_parts_and_typed_placeholders_stay_text(smolvlm, tmp_path):
    spec = with_settings(smolvlm, tmp_path)
    template = (
        "{% for m in messages %}{% for part in m.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
    )
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    encoder, low = PromptEncoder(spec), image_part(noise(1, 1), detail="low")
    prompt = encode(encoder, {"role": "user", "content": "<image>"}, user("<ima", "ge>", low))
    assert spell(encoder, prompt.tokens).startswith("<image><image>«<fake_token_around_image>»")


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"image_mean": [0.48, 0.45, 0.4]},
        {"image_std": 0.25},
        {"do_normalize": False},
        {"max_image_size": {"longest_edge": 364}},
        {"size": {"height": 5, "width": 5}},
    ],
)
def test_preprocessing_that_workers_would_not_match_is_refused(smolvlm, tmp_path, changes):
    with pytest.raises(SetupError, match=r"preprocessor_config\.json"):
        PromptEncoder(with_settings(smolvlm, tmp_path, **changes))
