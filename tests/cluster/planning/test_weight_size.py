"""The planned size of a rank's weights is that of the matrices which the engine loads."""

import json
import re

import pytest

from baton.models.layout import Layout
from cluster.config import Model
from cluster.planning.models import resolve_model
from cluster.planning.weight_size import rank_bytes
from engine.distributed.groups import ParallelGroups
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.interface.matmul import Experts
from engine.kernels.interface.weights import TENSORS, Matrix
from engine.kernels.reference import ReferenceKernels
from engine.runner.model_runner import ModelRunner
from tests.support import qwen3_5
from tests.support.dsa_configs import BLOCK_FP8, GLM_5_2, published
from tests.support.paths import ROOT
from tests.support.server import run_baton

SMALL = {"vocab_size": 384, "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
GLM = {
    **GLM_5_2,
    **SMALL,
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "q_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "v_head_dim": 64,
    "moe_intermediate_size": 256,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "first_k_dense_replace": 1,
    "index_n_heads": 2,
    "indexer_types": ["full", "shared", "full"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
}
GPT_OSS = SMALL | {
    "model_type": "gpt_oss",
    "intermediate_size": 96,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "sliding_window": 32,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
LLAMA = SMALL | {"model_type": "llama"}
NVFP4 = {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "model.layers.1.self_attn*"]}
AWQ = {"quant_method": "awq", "group_size": 64}
TWO, EXPERTS = Layout(tp=2), Layout(dp=2, ep=2)


def resolve(folder, config, quantization=None, **keys):
    (file := folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": quantization})
    )
    return resolve_model(Model(source=str(file), random_weights=True, **keys), with_weights=False)


def matrices(value, seen, *, with_bias=False):
    """Yields the tensors of every matrix that a model holds, and its routed experts' biases."""
    if id(value) in seen:
        return
    seen[id(value)] = value
    if isinstance(value, Matrix):
        tensors = (getattr(value, name) for name in TENSORS if with_bias or name != "bias")
        yield from (tensor for tensor in tensors if tensor is not None)
    elif isinstance(value, tuple | list):
        for item in value:
            yield from matrices(item, seen, with_bias=isinstance(value, Experts))
    elif type(value).__module__.startswith("engine."):
        yield from matrices(list(getattr(value, "__dict__", {}).values()), seen)


@pytest.mark.parametrize(
    ("config", "quantization", "keys", "layouts"),
    [
        pytest.param(LLAMA, None, {"quantize": "int8"}, [TWO], id="int8"),
        pytest.param(LLAMA, AWQ, {}, [Layout(), Layout(tp=4)], id="awq"),
        pytest.param(LLAMA, NVFP4, {"quantize": "int8"}, [TWO], id="nvfp4 with int8"),
        pytest.param(GLM, None, {"draft": "mtp"}, [TWO], id="glm"),
        pytest.param(GLM, BLOCK_FP8, {"draft": "mtp"}, [TWO, EXPERTS], id="glm fp8"),
        pytest.param(GLM, NVFP4, {}, [TWO], id="glm nvfp4"),
        pytest.param(qwen3_5.DENSE, None, {"draft": "mtp"}, [TWO], id="qwen"),
        pytest.param(qwen3_5.MOE, BLOCK_FP8, {"draft": "mtp"}, [TWO, EXPERTS], id="qwen fp8"),
        pytest.param(GPT_OSS, {"quant_method": "mxfp4"}, {}, [TWO, EXPERTS], id="gpt-oss"),
    ],
)
def test_every_rank_loads_the_planned_bytes(tmp_path, config, quantization, keys, layouts):
    spec = resolve(tmp_path, config, quantization, **keys)
    kernels = CpuKernels(threads=1) if spec.int8 else ReferenceKernels()  # which widens INT8
    for layout in layouts:
        for rank in range(layout.ranks):
            runner = ModelRunner(spec, kernels, groups=ParallelGroups(layout, rank))
            loaded = sum(tensor.nbytes for tensor in matrices(runner, {}))
            assert rank_bytes(spec, layout, rank) == loaded, (layout, rank)


@pytest.mark.parametrize(
    ("stored", "served"),
    [(None, "bfloat16"), ("float8_e4m3fn", "bfloat16"), ("float16", "float16")],
)
def test_a_quantized_model_is_served_in_its_16_bit_type(tmp_path, stored, served):
    assert resolve(tmp_path, LLAMA | {"torch_dtype": stored}, BLOCK_FP8).dtype == served


def test_a_format_that_only_modelopts_own_file_states_is_planned(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": NVFP4}))
    assert resolve(tmp_path, LLAMA).architecture.quantization.label == "NVFP4"


def test_the_plan_for_glm_on_h200s(tmp_path):
    (config := tmp_path / "glm.json").write_text(json.dumps(published(GLM_5_2)))
    text = (ROOT / "deploy/glm-53-2-nodes.yaml").read_text()
    (file := tmp_path / "glm.yaml").write_text(text.replace("zai-org/GLM-5.3", str(config)))
    done = run_baton("check", file)
    pattern = r"H200, each with (\S+) GiB of bfloat16 and FP8 .* (\S+) GiB of KV \((\S+) tokens"
    assert re.findall(pattern, done.stdout) == [("92.3", "27.7", "2,460,288")], done.stderr
    assert done.stdout.count("context 1,048,576") == done.stdout.count(": 2 x auto") == 1
