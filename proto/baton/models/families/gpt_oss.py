"""gpt_oss"""

from baton.errors import SetupError
from baton.models.architecture import Architecture
from baton.models.families.common import Config


def read_gpt_oss(raw: Config) -> Architecture:
    raise SetupError("this family is not supported")
