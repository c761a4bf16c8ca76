import pytest

from baton.models.layout import Layout
from bench.gpu.shapes import KIMI_LAYERS, LLAMA_8B
from tests.support.compiling import CAPABILITIES, Model, compiled_kernels

pytestmark = pytest.mark.cuda

_FEW_EXPERTS = KIMI_LAYERS | {"n_routed_experts": 16, "quantization_config": None}
LLAMA = Model(LLAMA_8B | {"num_hidden_layers": 1}, eagle="LlamaForCausalLMEagle3")
KIMI_TP8 = Model(KIMI_LAYERS, Layout(tp=8))
KIMI_TP8_DCP8 = Model(KIMI_LAYERS, Layout(tp=8, dcp=8), "Eagle3DeepseekV2ForCausalLM")
KIMI_DP8_EP8 = Model(KIMI_LAYERS, Layout(dp=8, ep=8), "Eagle3DeepseekV2ForCausalLM")
KIMI_UNPACKED = Model(_FEW_EXPERTS, Layout(dp=8, ep=8))

_COMMON = {"_embed", "_rope_cos_sin", "_rms_norm", "_matmul", "_silu_and_mul", "_sample"}
_ATTENTION = {"_attend", "_merge", "_gather", "_attend_unpaged"}
_MOE = {"_select_experts", "_list_choices", "_list_tiles", "_grouped_gemm", "_sum_experts"}
_KIMI = _MOE | {"_store_mla"}
_MODELS = {
    "LLAMA": {"_store_kv"},
    "KIMI_TP8": _KIMI,
    "KIMI_TP8_DCP8": _KIMI | {"_merge_shards"},
    "KIMI_DP8_EP8": _KIMI,
    "KIMI_UNPACKED": _KIMI,
}


@pytest.mark.parametrize("model", _MODELS)
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_kernel_compiles_at_real_shapes_within_shared_memory(capability, model):
    names = compiled_kernels(capability, f"tests.cuda.test_compiling:{model}")
    assert names == _COMMON | _ATTENTION | _MODELS[model]
