import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.cuda

_COMMON = {"_embed", "_rope_cos_sin", "_rms_norm", "_silu_and_mul", "_attend", "_merge", "_sample"}
_MOE = {"_select_experts", "_list_choices", "_list_tiles", "_grouped_gemm", "_sum_experts"}


@pytest.mark.parametrize(("capability", "shared_limit"), [(80, 163 << 10), (90, 227 << 10)])
def test_every_kernel_compiles_at_real_shapes_within_shared_memory(capability, shared_limit):
    command = [sys.executable, "-m", "tests.support.compiler", str(capability)]
    output = subprocess.check_output(command, env=_without_interpreter())
    models = json.loads(output)
    for model, binaries in models.items():
        own = _MOE | {"_store_mla"} if model.startswith("kimi") else {"_store_kv"}
        assert {name for name, _ in binaries} == _COMMON | own
        assert [(model, name, size) for name, size in binaries if size > shared_limit] == []
    assert len(models) == 4


def _without_interpreter():
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
