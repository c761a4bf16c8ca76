import os
import shutil

import pytest


def need(available, reason):
    """Skips a test that this machine cannot run. In CI, the test fails instead."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need_program(name):
    need(shutil.which(name), f"{name} is not installed")
