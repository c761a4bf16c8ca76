state_dir: state
usage_days: 36500
limits: {requests_per_minute: 600}
queue: {retention_days: 36500}
webhooks: [{url: "http://127.0.0.1:9/events", secret: "c3Nzc3Nzc3Nzc3Nzc3Nzc3Nzc3Nzc3Nzc3Nzc3Nzc3M="}]
models:
  - source: model
    name: tiny
    dtype: bfloat16
    price: {input: 0.60, cached_input: 0.10, output: 3.00}
    groups:
      - {role: decode, device: cpu, kv_memory: 1MiB, kv_disk: 128KiB}
