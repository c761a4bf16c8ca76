"""Makes prompts, and the `Submit` commands that a router would send for them."""

import random

from baton.hashing import block_hashes, reusable_blocks
from baton.messages import Sampling, Submit

ROOT = b"r" * 16


def prompt(length, seed=0):
    source = random.Random(seed)
    return [source.randrange(32, 127) for _ in range(length)]


def make_submit(request, tokens, max_tokens=4, sampling=None, root=ROOT, **rest):
    if rest.get("source"):
        rest = {"found_blocks": reusable_blocks(len(tokens)), "promise": request} | rest
    return Submit(
        request=request,
        tokens=tokens,
        root=root,
        hashes=block_hashes(root, tokens),
        max_tokens=max_tokens,
        sampling=sampling or Sampling(),
        **rest,
    )
