"""Tiny checkpoints with sliding windows, and steps that keep a state slot."""

import json

import torch
from safetensors.torch import load_file, save_file

from baton.blocks import blocks_for
from engine.kernels.batch import Batch
from tests.support.models import write_tiny_model

WINDOW = 24
_WEIGHTS = "model.safetensors"
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def write_windowed_qwen3(folder, full_layers=1, **changes):
    """The first `full_layers` of its two layers have full attention."""
    window = {"use_sliding_window": True, "sliding_window": WINDOW}
    return write_tiny_model(folder, "qwen3", max_window_layers=full_layers, **window | changes)


def write_gpt_oss(folder, *, mxfp4=False, dtype=torch.float32, **changes):
    """Both formats hold the same numbers, so the plain one is the oracle of the other."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "truncate": False}
    settings = {
        "intermediate_size": 64,
        "sliding_window": WINDOW,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "swiglu_limit": 2.0,  # low enough to matter
        "rope_parameters": yarn | {"original_max_position_embeddings": 1024},
    }
    write_tiny_model(folder, "gpt_oss", **settings | changes)
    tensors = {name: x.to(dtype, copy=True) for name, x in load_file(folder / _WEIGHTS).items()}
    generator = torch.Generator().manual_seed(0)
    for name in sorted(name for name in tensors if name.endswith("_proj")):
        experts, inputs, outputs = tensors.pop(name).shape
        nibbles = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
        scales = torch.randint(122, 125, nibbles.shape[:3], generator=generator)
        if mxfp4:
            blocks = nibbles[..., ::2] | nibbles[..., 1::2] << 4
            tensors |= {f"{name}_blocks": blocks.byte(), f"{name}_scales": scales.byte()}
        else:
            values = torch.cat([_E2M1, -_E2M1])[nibbles] * 2.0 ** (scales[..., None] - 127)
            tensors[name] = values.flatten(2).mT.to(dtype).contiguous()
    save_file(tensors, folder / _WEIGHTS, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["dtype"] = str(dtype).removeprefix("torch.")
    if mxfp4:
        plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
        config["quantization_config"] = {
            "quant_method": "mxfp4",
            "modules_to_not_convert": [*plain, "lm_head"],
        }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def logits_in_chunks(runner, tokens, chunks, dcp=1):
    """Runs one sequence in slot 1. `chunks` has each step's number of tokens."""
    blocks = range(1, blocks_for(len(tokens)) + 1)
    table, start, parts = [block * dcp + i % dcp for i, block in enumerate(blocks)], 0, []
    for count in chunks:
        batch = Batch.of([(tokens[start : start + count], start, table)])
        batch.slots[0], start = 1, start + count
        parts.append(runner.compute(batch, list(range(count))))
    return torch.cat(parts)
