import pytest
from msgspec import Struct
from msgspec.structs import asdict, replace

from baton.fingerprint import kv_fingerprint
from baton.models.architecture import (
    Architecture,
    MLAConfig,
    RopeConfig,
    VisionConfig,
    WindowConfig,
)
from baton.models.delta import DeltaConfig
from baton.models.draft import DraftArchitecture
from baton.models.indexer import IndexerConfig
from baton.models.moe import ClampedSwiglu, MoEConfig
from baton.models.quantization import Quantization, Scheme
from baton.specs import DraftSpec, HubSource, ModelSpec, SamplingOptions

DENSE = Architecture(
    family="llama",
    prefix="model.",
    head_name="lm_head",
    vocab_size=300,
    hidden_size=64,
    mlp_size=96,
    layers=2,
    heads=4,
    kv_heads=2,
    head_dim=16,
    norm_epsilon=1e-5,
    max_positions=4096,
    rope=RopeConfig(),
    tied_embeddings=True,
    attention_scale=0.25,
)
FULL = replace(
    DENSE,
    rope=RopeConfig("yarn", 50_000.0, 512, 8.0, attention_factor=1.5),
    latent=MLAConfig(rank=32, query_rank=24, plain_dim=12, value_dim=10, interleaved=True),
    experts=MoEConfig(layers=(1,), count=8, chosen=3, size=40),
    quantization=Quantization(rules=(("lm_head", None), ("", Scheme("int4", (1, 32))))),
    vision=VisionConfig(
        kind="moonvit",
        token=7,
        hidden_size=48,
        mlp_size=80,
        layers=3,
        heads=6,
        patch=14,
        merge=2,
        table=(8, 9),
        norm_epsilon=1e-6,
    ),
)
EVERYTHING = replace(
    FULL,
    rotary_dim=8,
    nope_layers=(1,),
    indexer=IndexerConfig(layers=(0,), heads=2, width=16, top_k=8, interleaved=True),
    window=WindowConfig(layers=(2,), tokens=8),
    delta=DeltaConfig(
        layers=(3,), key_heads=2, value_heads=4, key_dim=16, value_dim=16, conv_width=4
    ),
    experts=replace(FULL.experts, swiglu=ClampedSwiglu(alpha=1.7, limit=7.0)),
)
# The weights' checksum covers the names of tensors, and quantization has its own test.
NAMES = ("mtp_names", "unread", "names", "quantization")


def fingerprint(shape, draft=None):
    spec = ModelSpec(
        name="m",
        folder="",
        architecture=shape,
        draft=draft,
        dtype="bfloat16",
        max_context=64,
        defaults=SamplingOptions(),
    )
    return kv_fingerprint(spec, -12345, "panels").hex()


@pytest.mark.parametrize(
    ("shape", "released"),
    [
        (DENSE, "691e19dabfe850bb8b1b891ef6f1fbbb657307d544ad4bc105fc684c1757dd66"),
        (FULL, "d6b7b0b041f1383ee7c778ef5d14dc75738745d9c629c6acb3166809783997f4"),
    ],
)
def test_models_keep_the_fingerprints_that_released_disk_tiers_hold(shape, released):
    assert fingerprint(shape) == released


def with_one_field_changed(struct):
    for name, value in asdict(struct).items():
        if name in NAMES:
            continue
        if isinstance(value, Struct):
            others = with_one_field_changed(value)
        else:
            others = [(None, value + value if isinstance(value, str | tuple) else value + 1)]
        for inner, other in others:
            yield f"{name}.{inner}" if inner else name, replace(struct, **{name: other})


def test_every_field_of_the_architecture_changes_the_fingerprint():
    """A new field that the fingerprint left out would let two different models share KV."""
    changed = dict(with_one_field_changed(EVERYTHING))
    assert "experts.swiglu.limit" in changed
    assert [
        name for name, shape in changed.items() if fingerprint(shape) == fingerprint(EVERYTHING)
    ] == []


@pytest.mark.parametrize("shape", [DENSE, FULL])
def test_each_weight_format_has_its_own_fingerprint(shape):
    """Random weights have no checksum that would tell them apart."""
    schemes = [Scheme("int4", (1, 32)), Scheme("int4", (1, 32), zeros=True), Scheme("fp8", (1, 0))]
    formats = [None, *(Quantization(rules=(("", scheme),)) for scheme in schemes)]
    assert len({fingerprint(replace(shape, quantization=own)) for own in formats}) == 4


def test_a_drafts_shape_and_precision_change_the_fingerprint_but_not_its_name_or_length():
    shape = DraftArchitecture(
        kind="eagle3", shape=EVERYTHING, head_size=100, state_layers=(0, 1, 1)
    )
    draft = DraftSpec(name="d", folder="f", hub=HubSource("r", "c"), architecture=shape)
    ours, changed = fingerprint(DENSE, draft), dict(with_one_field_changed(draft))
    assert ours != fingerprint(DENSE)
    same = [name for name, other in changed.items() if fingerprint(DENSE, other) == ours]
    assert same == ["name", "folder", "hub.repo", "hub.commit", "fixed_tokens"]
