# Kimi K2.5 on two nodes of 8 H200s: the minimum for one prefill and one decode replica.
# `baton check deploy/kimi-k25-2-nodes.yaml` prints the memory plan.
# This file passes that check, but has never run on its hardware.
listen: {host: 0.0.0.0, port: 8000, grpc_port: 9000}
models:
  - name: "@cf/moonshotai/kimi-k2.5"
    source: moonshotai/Kimi-K2.5
    draft: lightseekorg/kimi-k2.5-eagle3-mla
    price: {input: 0.60, cached_input: 0.10, output: 3.00}  # USD for a million tokens
    groups:
      # All eight GPUs work on each prompt, which gives the lowest TTFT.
      # tp alone would repeat MLA's KV on every GPU. With dcp, they cache eight times as much.
      - {role: prefill, tp: 8, dcp: 8, accelerator: H200, step_tokens: 8192}
      # Each GPU attends for its own requests, so attention needs no collectives.
      - {role: decode, dp: 8, ep: 8, accelerator: H200}
