"""Other implementations of the draft models. Each returns what `Pair.guess` should.

They follow the published convention, in which entry i pairs the state at i with token i + 1.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from engine.models.drafts.base import ABSENT_LOGIT
from tests.support.drafts import dense_mla_layer
from tests.support.guessing import GUESSES, UNSCORED
from tests.support.needs import need

REFERENCES = Path(sys.prefix, "references")  # see the Makefile


@torch.no_grad()
def residual_stream(decoder, tokens, layers):
    """Concatenates the inputs of `layers`. In `hidden_states`, the last output is normed."""
    last = []
    hook = decoder.norm.register_forward_pre_hook(lambda module, inputs: last.append(inputs[0]))
    states = decoder(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    hook.remove()
    return torch.cat([[*states[:-1], *last][layer] for layer in layers], dim=2)


@torch.no_grad()
def speculators_guesses(target, folder, tokens, layers):
    """Runs `Eagle3DraftModel`, whose training pass makes chained guesses from every position."""
    speculators, oracle = _import_speculators(), _causal_lm(target)
    raw = json.loads((folder / "config.json").read_text())
    if "transformer_layer_config" not in raw:
        flags = {key: raw[key] for key in ("draft_vocab_size", "fc_norm") if key in raw}
        raw = flags | {"transformer_layer_config": raw}
    config = speculators.Eagle3SpeculatorConfig(**raw)
    config.transformer_layer_config._attn_implementation = "eager"
    model = speculators.Eagle3DraftModel(config).eval()
    tensors = {"embed_tokens.weight": oracle.model.embed_tokens.weight}
    tensors["lm_head.weight"] = oracle.lm_head.weight
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors[name.removeprefix("model.").replace("midlayer.", "layers.0.")] = tensor
    missing, unexpected = model.load_state_dict(tensors, strict=False)
    assert not unexpected
    assert all(name.startswith("verifier_") for name in missing)

    steps = []
    model.lm_head.register_forward_hook(lambda module, inputs, logits: steps.append(logits[0]))
    ids, states = torch.tensor([tokens[1:]]), residual_stream(oracle.model, tokens[:-1], layers)
    with torch.compiler.set_stance("force_eager"):
        model(states, ids, torch.zeros_like(ids), ttt_steps=GUESSES)
    last = len(tokens) - GUESSES - 1
    own = torch.cat([steps[0][UNSCORED - 1 : last], *(step[last][None] for step in steps)])
    if model.t2d is None:
        return own
    logits = torch.full((len(own), len(model.t2d)), ABSENT_LOGIT)
    logits[:, model.t2d] = own
    return logits


@torch.no_grad()
def mla_eagle_guesses(decoder, folder, tokens, layers):
    """EAGLE-3.1, assembled from the modules of transformers' DeepSeek-V3."""
    config = AutoConfig.for_model(
        **dense_mla_layer(json.loads((folder / "config.json").read_text()))
    )
    body, tensors = AutoModel.from_config(config).eval(), load_file(folder / "model.safetensors")
    for name, parameter in body.named_parameters():
        parameter.data = tensors[name]  # which widens attention's input
    (layer,) = body.layers

    def norm(x, name):
        return torch.rms_norm(x, x.shape[-1:], tensors[f"{name}.weight"], config.rms_norm_eps)

    def forward(states, ids):
        embedded = layer.input_layernorm(body.embed_tokens(ids))
        x = torch.cat([embedded, norm(states, "layers.0.hidden_norm")], dim=2)
        rope = body.rotary_emb(x, torch.arange(ids.shape[1])[None])
        mask = torch.full((1, 1, ids.shape[1], ids.shape[1]), -torch.inf).triu(1)
        x = states + layer.self_attn(x, position_embeddings=rope, attention_mask=mask)[0]
        return body.norm(x + layer.mlp(layer.post_attention_layernorm(x)))

    parts = residual_stream(decoder, tokens[:-GUESSES], layers).chunk(len(layers), dim=2)
    normed = torch.cat([norm(x, f"fc_norm.{i}") for i, x in enumerate(parts)], dim=2)
    return _chain(forward, normed @ tensors["fc.weight"].T, tokens) @ tensors["lm_head.weight"].T


@torch.no_grad()
def mtp_guesses(folder, tokens):
    from transformers.modeling_layers import MtpModel

    oracle = _causal_lm(folder)
    # transformers looks for the layer at the index that it has in the full-size DeepSeek-V3.
    oracle._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{len(oracle.model.layers)}.*"]
    mtp = MtpModel.from_pretrained(oracle).eval()

    def forward(states, ids):
        return mtp.forward_layer(0, states, torch.arange(ids.shape[1])[None], None, input_ids=ids)

    states = oracle.model(torch.tensor([tokens[:-GUESSES]])).last_hidden_state
    return mtp.shared_head(_chain(forward, states, tokens))


@torch.no_grad()
def whole_model_guesses(folder, tokens, vocabulary):
    return _causal_lm(folder)(torch.tensor([tokens])).logits[0, UNSCORED:, :vocabulary]


def _chain(forward, states, tokens):
    """Each guess recomputes the whole sequence, with the last output as one more state."""
    for _ in range(GUESSES):
        outputs = forward(states, torch.tensor([tokens[1 : states.shape[1] + 1]]))
        states = torch.cat([states, outputs[:, -1:]], dim=1)
    return outputs[0, UNSCORED - 1 :]


def _causal_lm(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def _import_speculators():
    need(REFERENCES.exists(), "speculators is not installed. `make test` installs it")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(REFERENCES)
        # The loader of training data needs `datasets`. The model takes only this type from it.
        patch.setitem(sys.modules, "speculators.train.data", SimpleNamespace(BatchType=dict))
        import speculators
    return speculators
