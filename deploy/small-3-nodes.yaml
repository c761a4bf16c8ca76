# A small model on a prefill and a decode node, to try a new cluster before the real weights.
# The roles are fixed so that each worker runs on the node of that name, and KV crosses the network.
listen: {host: 0.0.0.0, port: 8000, grpc_port: 9000}
models:
  - source: HuggingFaceTB/SmolLM2-135M-Instruct
    groups:
      - {role: prefill}
      - {role: decode}
