# Kimi K2.5 on six nodes of 8 H200s, for many long sessions.
# `baton check deploy/kimi-k25-6-nodes.yaml` prints the memory plan.
# This file passes that check, but has never run on its hardware.
listen: {host: 0.0.0.0, port: 8000, grpc_port: 9000}
routers: 2
database: postgresql://baton@db/baton  # keys, usage and batches survive losing the head node
models:
  - name: "@cf/moonshotai/kimi-k2.5"
    source: moonshotai/Kimi-K2.5
    draft: lightseekorg/kimi-k2.5-eagle3-mla
    price: {input: 0.60, cached_input: 0.10, output: 3.00}  # USD for a million tokens
    groups:
      - {role: prefill, replicas: 2, tp: 8, dcp: 8, ep: 8, accelerator: H200, step_tokens: 8192}
      # Each replica spans two nodes. Each GPU then holds half as many experts, and twice the KV.
      - {role: decode, replicas: 2, dp: 16, ep: 16, accelerator: H200}
