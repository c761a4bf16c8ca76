"""What is prepared once for a request, and not for each choice or in each step. Pure."""

from array import array

import numpy as np
from msgspec.structs import replace

from baton.messages import Submit
from engine.scheduler.restrictions import CompiledRestrictions

_MAX_SPARSE_BIASES = 256  # more take longer to read from a dict than a whole row takes to add


class SharedByChoices:
    def __init__(self, submit: Submit) -> None:
        self.tokens, self.sampling = array("i", submit.tokens), submit.sampling
        given = submit.restrictions
        self.restrictions = CompiledRestrictions(given, submit.stop_tokens) if given else None
        # Without duplicates, the repetition penalty's cost does not grow with the prompt.
        repeats = self.sampling.repetition_penalty != 1
        self.distinct = array("i", set(submit.tokens[: submit.prompt_length]) if repeats else ())
        self.dense_bias = None
        if len(bias := self.sampling.logit_bias) > _MAX_SPARSE_BIASES:
            tokens = np.fromiter(bias, np.int64, len(bias))
            self.dense_bias = np.zeros(tokens.max() + 1, np.float32)
            self.dense_bias[tokens] = np.fromiter(bias.values(), np.float32, len(bias))
            self.sampling = replace(self.sampling, logit_bias={})
