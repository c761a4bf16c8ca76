"""EAGLE-3 in plain torch, which shares no code with the engine, and its published format."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn


def target_states(hidden_states: tuple[Tensor, ...]) -> Tensor:
    """Joins the three of transformers' `hidden_states` that EAGLE-3 reads by default."""
    layers = len(hidden_states) - 1
    return torch.cat([hidden_states[index] for index in (2, layers // 2, layers - 3)], -1)


def _linears(**shapes: tuple[int, int]) -> nn.ModuleDict:
    return nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})


class _Layer(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, inner = config["hidden_size"], config["intermediate_size"]
        self.head_dim, self.theta = config["head_dim"], config["rope_theta"]
        self.kv_heads = config["num_key_value_heads"]
        q, kv = config["num_attention_heads"] * self.head_dim, self.kv_heads * self.head_dim
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm = (
            nn.RMSNorm(width, config["rms_norm_eps"]) for _ in range(3)
        )
        self.self_attn = _linears(
            q_proj=(2 * width, q), k_proj=(2 * width, kv), v_proj=(2 * width, kv), o_proj=(q, width)
        )
        self.mlp = _linears(
            gate_proj=(width, inner), up_proj=(width, inner), down_proj=(inner, width)
        )

    def forward(self, embedded: Tensor, hidden: Tensor, kv: list[tuple[Tensor, Tensor]]) -> Tensor:
        """Makes one more guess from every row. `kv` holds the earlier guesses' keys and values."""
        joined = torch.cat([self.input_layernorm(embedded), self.hidden_norm(hidden)], -1)
        q, k, v = (  # each [batch, KV heads, heads in a group, rows, head_dim]
            self.self_attn[name](joined)
            .unflatten(-1, (self.kv_heads, -1, self.head_dim))
            .movedim(1, 3)
            for name in ("q_proj", "k_proj", "v_proj")
        )
        rows = hidden.shape[1]
        positions = torch.arange(rows) + len(kv)
        q = self._rotate(q, positions) * self.head_dim**-0.5
        kv.append((self._rotate(k, positions), v))

        # A row sees the rows up to itself as the target's states made them, and its own guesses.
        (keys, values), *guessed = kv
        scores = [q @ keys.mT + torch.full((rows, rows), -torch.inf).triu(1)]
        scores += [(q * key).sum(-1, keepdim=True) for key, _ in guessed]
        weights = torch.cat(scores, -1).softmax(-1)
        attended = weights[..., :rows] @ values
        for index, (_, value) in enumerate(guessed):
            attended = attended + weights[..., rows + index, None] * value

        hidden = hidden + self.self_attn["o_proj"](attended.movedim(3, 1).flatten(2))
        normed = self.post_attention_layernorm(hidden)
        gated = nn.functional.silu(self.mlp["gate_proj"](normed)) * self.mlp["up_proj"](normed)
        return hidden + self.mlp["down_proj"](gated)

    def _rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        rates = self.theta ** -(torch.arange(0, self.head_dim, 2) / self.head_dim)
        angles = positions[:, None] * rates
        (first, second), cos, sin = heads.chunk(2, -1), angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Eagle(nn.Module):
    d2t: Tensor  # the target's id for the draft's token i is i + d2t[i]
    t2d: Tensor  # whether the draft has each of the target's tokens

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config = config
        width, head_size = config["hidden_size"], config["draft_vocab_size"]
        self.fc = nn.Linear(3 * width, width, bias=False)
        self.midlayer = _Layer(config)
        self.norm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.lm_head = nn.Linear(width, head_size, bias=False)
        self.register_buffer("d2t", torch.zeros(head_size, dtype=torch.int64))
        self.register_buffer("t2d", torch.zeros(config["vocab_size"], dtype=torch.bool))

    def forward(self, states: Tensor, embedded: Tensor, guesses: int) -> list[Tensor]:
        """The logits of each guess, given the target's states and embeddings of whole sequences.

        Row i of guess g is for token i + g + 2, if the guesses before it were right. It reads the
        states up to i. The last g + 1 rows lack their token, and mean nothing.
        """
        hidden, logits = self.fc(states), []
        kv: list[tuple[Tensor, Tensor]] = []
        for guess in range(guesses):
            hidden = self.midlayer(embedded.roll(-guess - 1, 1), hidden, kv)
            logits.append(self.lm_head(self.norm(hidden)))
        return logits

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        tensors = {
            name: tensor.bfloat16() if tensor.is_floating_point() else tensor
            for name, tensor in self.state_dict().items()
        }
        save_file(tensors, folder / "model.safetensors")

    @classmethod
    def load(cls, folder: Path) -> "Eagle":
        eagle = cls(json.loads((folder / "config.json").read_text()))
        eagle.load_state_dict(load_file(folder / "model.safetensors"))
        return eagle
