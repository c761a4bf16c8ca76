"""dsa"""

from baton.errors import SetupError
from baton.models.architecture import Architecture
from baton.models.families.common import Config


def read_deepseek_v32(raw: Config) -> Architecture:
    raise SetupError("this family is not supported")


def read_glm_moe_dsa(raw: Config) -> Architecture:
    raise SetupError("this family is not supported")
