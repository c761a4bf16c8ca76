# Kimi K2.5 on two nodes of 8 H200s: the least that holds a prefill and a decode copy.
# `baton check deploy/kimi-k25-2-nodes.yaml` prints the memory plan.
# This file has been checked, and has never run on its hardware.
listen: {host: 0.0.0.0, port: 8000, grpc_port: 9000}
models:
  - name: "@cf/moonshotai/kimi-k2.5"
    source: moonshotai/Kimi-K2.5
    price: {input: 0.60, cached_input: 0.10, output: 3.00}  # USD for a million tokens
    groups:
      # All eight GPUs work on each prompt, which gives the soonest first token.
      - {role: prefill, tp: 8, accelerator: H200, step_tokens: 8192}
      # Under tp every GPU would hold the same KV. With dp each has its own, five times as much in all.
      - {role: decode, dp: 8, ep: 8, accelerator: H200}
