# GLM-5.3 in FP8 on two nodes of 8 H200s: the minimum for disaggregated prefill.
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
      # `dp: 8, ep: 8` would repeat attention's weights, and leave each GPU 120,000 tokens of KV.
      # So prefill and decode want one layout, and the replicas can move between the two.
      - {role: auto, replicas: 2, tp: 8, dcp: 8, accelerator: H200}
