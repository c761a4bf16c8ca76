"""Loads whichever kind of tokenizer a model directory holds."""

from pathlib import Path

from baton.vocabulary.base import Vocabulary
from baton.vocabulary.hub import Tokenizer
from baton.vocabulary.kimi import RANKS_FILE, KimiTokenizer


def load_vocabulary(folder: Path) -> Vocabulary:
    return KimiTokenizer(folder) if (folder / RANKS_FILE).exists() else Tokenizer(folder)
