listen: {host: 0.0.0.0, port: 8080, grpc_port: 9090, open: yes}
routers: 2
state_dir: /var/lib/baton
kv_disk_dir: /mnt/kv
log_level: warning
database: postgresql://baton@db.example/baton
limits: {requests_per_minute: 600, tokens_per_minute: 1_000_000}
accounts:
  acme: {requests_per_minute: 0}
usage_days: 30
queue:
  busy_threshold: 0.5
  items_per_second: 20
  max_tries: 4
  lease_seconds: 15
  retention_days: 0.5
  max_batch_items: 5000
  max_batch_size: 2MB
  max_queued_items: 90000
  max_queued_size: 1.5 GiB
webhooks:
  - {url: "https://hooks.example/a", secret_env: HOOK_SECRET, events: [failed], accounts: [acme]}
  - {url: "https://hooks.example/b", secret: c3Nzc3Nzc3Nzc3Nzc3Nzc3Nzc3Nzc3Nzc3Nzc3Nzc3M=}
models:
  - source: example/model
    name: modèle
    aliases: [small, "@cf/example/model"]
    revision: v1
    dtype: float16
    quantize: none
    kv_dtype: fp8
    max_context: 8192
    random_weights: true
    image_hosts: [images.example, "cdn.example:8443"]
    result_shape: legacy
    defaults: {temperature: 0.6, top_p: 0.9, top_k: 40, min_p: 1e-2, repetition_penalty: 1.1,
      frequency_penalty: 0.1, presence_penalty: -0.1, max_tokens: 512}
    targets: {ttft: 1, inter_token: 0.05, deadline: 60}
    failover: {max_tries: 5, wait_seconds: 600, silence_seconds: 6}
    scaling: {accelerators: 32, up_seconds: 5, down_seconds: 100}
    price: {input: 0.60, cached_input: 0.10, output: 3}
    groups:
      - &shared
        role: prefill
        replicas: {min: 0, max: 4}
        nodes: big
        tp: 2
        device: cuda
        accelerator: H100
        accelerator_memory: 80GiB
        kv_memory: 1073741824
        kv_host_memory: 8G
        kv_disk: 100GB
        threads: 4
        step_tokens: 2048
        max_running: 64
        max_queued: 128
        transfer_timeout: 20
        step_timeout: 90
        drain_timeout: 45
      - <<: *shared
        role: decode
        name: acme
        accounts: [acme]
        replicas: 2
        dp: 2
        ep: 4
        draft_tokens: 3
        backlog_pace: 0
