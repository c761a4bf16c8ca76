"""EAGLE-3 and 3.1: a layer or a few, which read the target's residual stream at several depths.

`fc` reduces those to one state. The first layer's attention takes a token's embedding beside the
state before that token, and the state starts the residual stream.
"""

import torch
from torch import Tensor

from baton.errors import SetupError
from baton.models.draft import DraftArchitecture
from engine.kernels.batch import Batch
from engine.kernels.interface.weights import Matrix
from engine.models.builder import LayerBuilder
from engine.models.decoder import Decoder, Layer, run_layers
from engine.models.drafts.base import ABSENT_LOGIT, DraftModel
from engine.models.layers.base import Cache, Step
from engine.models.layers.rope import rope_on
from engine.models.loader.checkpoint import Checkpoint
from engine.models.loader.weights import WHOLE, Weights

# Ignoring one of these would only lower the acceptance rate, and nobody would notice.
_MUST_BE_READ = r"(model\.)?(midlayer|layers|fc|fc_norm|input_norm)\.(.*\.)?(weight|bias)"


class Eagle3(DraftModel):
    def __init__(self, builder: LayerBuilder, target: Decoder, draft: DraftArchitecture) -> None:
        super().__init__(builder, target)
        self.draft = draft
        body = builder.scope("model") if builder.weights.has("model.fc.weight") else builder
        self.state_width = hidden = self.arch.hidden_size

        count, width = len(draft.state_layers), target.arch.hidden_size
        self.fc_norms = [body.norm(f"fc_norm.{i}", width) for i in range(count) if draft.fc_norm]
        self.input_norm = body.norm("input_norm", count * width) if draft.norm_before_fc else None
        self.fc = body.pack(body.weights.matrix("fc", hidden, count * width, WHOLE))

        is_midlayer = body.weights.has("midlayer.hidden_norm.weight")
        first = body.scope("midlayer" if is_midlayer else "layers.0")
        self.state_norm = first.norm("hidden_norm", hidden)
        self.layers = [Layer(first, 0, self.state_norm)]
        self.layers += [Layer(body.scope(f"layers.{i}"), i) for i in range(1, self.arch.layers)]
        self.rope, self.norm = rope_on(self.kernels.device, self.arch), body.norm("norm", hidden)

        self.embeddings, self.lm_head = self._embeddings(body), self._lm_head(builder)
        self.token_ids = self._token_ids(builder.weights)
        if isinstance(source := builder.weights.source, Checkpoint) and builder.groups.rank == 0:
            source.check_used(_MUST_BE_READ)

    def run_target(self, batch: Batch, cache: Cache, *, kv_only: bool = False) -> Tensor:
        kernels, depth, wanted = self.kernels, self.target.arch.layers, self.draft.state_layers
        taken: dict[int, Tensor] = {}

        def tap(layer: int, hidden: Tensor) -> None:
            """Both kernels copy `hidden`, which the next layer may overwrite."""
            for index in (i for i, own in enumerate(wanted) if own == layer):
                if self.fc_norms:
                    taken[index] = kernels.rms_norm(hidden, self.fc_norms[index])
                else:
                    taken[index] = kernels.concat([hidden])

        hidden = self.target.forward(batch, cache, kv_only=kv_only and depth not in wanted, tap=tap)
        tap(depth, hidden)
        x = kernels.concat([taken.pop(index) for index in range(len(wanted))])
        if self.input_norm:
            x = kernels.rms_norm(x, self.input_norm)
        return kernels.concat([hidden, kernels.linear(x, self.fc)])

    def forward(
        self, batch: Batch, cache: Cache, states: Tensor, *, kv_only: bool = False
    ) -> Tensor:
        kernels = self.kernels
        embedded = self.shards.all_reduce(kernels.embed(self.embeddings, batch))
        states = states[: len(embedded)]
        normed = kernels.rms_norm(states, self.state_norm)
        x = kernels.concat([kernels.rms_norm(embedded, self.layers[0].attention_norm), normed])
        # The layer may overwrite its residual, so it gets a copy of the caller's states.
        hidden = normed if self.draft.norm_before_residual else kernels.concat([states])
        cos_sin = kernels.rope_cos_sin(self.rope, batch)
        out = run_layers(
            self.layers, hidden, Step(batch, cos_sin, cache), kv_only=kv_only, first_input=x
        )
        return kernels.rms_norm(out, self.norm) if self.draft.norm_output and not kv_only else out

    def logits(self, outputs: Tensor) -> Tensor:
        x = outputs if self.draft.norm_output else self.kernels.rms_norm(outputs, self.norm)
        local = self.kernels.linear(x, self.lm_head)
        own = self.shards.all_gather_columns(local, self.draft.head_size).float()
        if self.token_ids is None:
            return self._fit_vocabulary(own)
        logits = own.new_full((len(own), self.target.arch.vocab_size), ABSENT_LOGIT)
        return logits.index_copy_(1, self.token_ids, own)

    def _embeddings(self, body: LayerBuilder) -> Matrix:
        if body.weights.has("embed_tokens.weight"):
            return body.vocab_parallel("embed_tokens", self.arch.vocab_size)
        self._check_shared("embed_tokens", self.target.arch.vocab_size)
        return self.target.embeddings

    def _lm_head(self, builder: LayerBuilder) -> Matrix:
        if builder.weights.has("lm_head.weight"):
            return builder.vocab_parallel("lm_head", self.draft.head_size)
        self._check_shared("lm_head", self.draft.head_size)
        return self.target.lm_head

    def _check_shared(self, name: str, tokens: int) -> None:
        target = self.target.arch
        needed, found = [tokens, self.arch.hidden_size], [target.vocab_size, target.hidden_size]
        if needed != found:
            raise SetupError(
                f"The draft has no {name}.weight, and cannot share the target's, which is {found}: "
                f"the draft's config.json calls for {needed}."
            )

    def _token_ids(self, weights: Weights) -> Tensor | None:
        """The target's id for each row of the LM head, or None if that is the row's index."""
        count, vocabulary = self.draft.head_size, self.target.arch.vocab_size
        name = "model.d2t" if weights.has("model.d2t") else "d2t"
        if not weights.has(name) and count in (vocabulary, self.arch.vocab_size):
            return None
        offsets = torch.tensor(weights.source.integers(name, count))
        if not offsets.any():
            return None
        ids = offsets + torch.arange(count)
        if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
            raise SetupError(
                f"The draft's d2t gives the token id {int(outside[0])}, but the target has "
                f"{vocabulary} tokens. Was the draft trained for another model?"
            )
        if len(ids.unique()) < count:
            raise SetupError("The draft's d2t maps two of its tokens to the same token id.")
        return ids.to(weights.device)
