# `baton serve-config` turns this cluster file into the serveConfigV2 of rayservice.yaml.
listen: {host: 0.0.0.0, port: 8000, grpc_port: 9000}
# PGPASSWORD comes from the secret. An upgrade runs two heads at once, which SQLite cannot serve.
database: postgresql://baton@postgres/baton
routers: 2  # on the head, and as many on the prefill pods and on the decode pods
models:
  - name: "@cf/moonshotai/kimi-k2.5"
    source: moonshotai/Kimi-K2.5
    draft: lightseekorg/kimi-k2.5-eagle3-mla
    price: {input: 0.60, cached_input: 0.10, output: 3.00}
    # Memory is planned before the worker pods join, so each group names its accelerator.
    groups:
      - {role: prefill, nodes: prefill, tp: 8, dcp: 8, accelerator: H200}
      - {role: decode, nodes: decode, dp: 8, ep: 8, accelerator: H200}
