# Two models on one machine: baton serve --config deploy/two-models.yaml
listen: {host: 127.0.0.1, port: 8000}
models:
  - name: "@cf/huggingface/smollm2-135m"
    aliases: [smol]
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    defaults: {temperature: 0.2, top_p: 0.9}
    groups:
      - {role: auto, replicas: 3, kv_memory: 768MiB}  # each prefills or decodes, as the load needs

  # With no prefill group, decode workers compute their own prompts.
  - name: smol-exact
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    dtype: float32
    max_context: 2048
    groups:
      - {role: decode, kv_memory: 512MiB}
