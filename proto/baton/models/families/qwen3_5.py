"""qwen3_5"""

from baton.errors import SetupError
from baton.models.architecture import Architecture
from baton.models.families.common import Config


def read_text(raw: Config) -> Architecture:
    raise SetupError("this family is not supported")


def read_moe_text(raw: Config) -> Architecture:
    raise SetupError("this family is not supported")


def read_whole(decoder: Architecture, raw: Config) -> Architecture:
    raise SetupError("this family is not supported")
