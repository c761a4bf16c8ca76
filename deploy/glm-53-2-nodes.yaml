# GLM-5.3 in FP8 on two nodes of 8 H200s: the minimum for one prefill and one decode replica.
# `baton check deploy/glm-53-2-nodes.yaml` prints the memory plan.
# This file passes that check, but has never run on its hardware.
listen: {host: 0.0.0.0, port: 8000, grpc_port: 9000}
models:
  - name: "@cf/zai-org/glm-5.3"
    source: zai-org/GLM-5.3
    draft: mtp
    groups:
      # All eight GPUs work on each prompt, which gives the lowest TTFT.
      # tp alone would repeat MLA's KV on every GPU. With dcp, they cache eight times as much.
      - {role: prefill, tp: 8, dcp: 8, accelerator: H200, step_tokens: 8192}
      # `dp: 8, ep: 8` would repeat attention's weights, and leave each GPU 120,000 tokens of KV.
      - {role: decode, tp: 8, dcp: 8, accelerator: H200}
