groups:
  - name: baton
    rules:
      - alert: BatonUnreachable
        expr: up{job=~"baton.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} does not answer /metrics"
          description: No router is up, Ray's head is down, or the scrape's key was revoked or has expired.

      - alert: BatonNoDecodeWorker
        # Failed requests are part of the condition, since an idle model may have scaled to zero.
        expr: |
          sum by (job, gen_ai_request_model) (baton_workers{role="decode", state="ready"}) == 0
          and on (job, gen_ai_request_model)
          increase(baton_errors_total{error_type="no_worker"}[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.gen_ai_request_model }} has no decode worker, and requests time out"
          description: "`baton status` shows what is loading or has failed."

      - alert: BatonWorkerFailedToLoad
        expr: baton_workers{state="failed"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A replica of {{ $labels.job }} failed to start"
          description: "`baton status` shows its error."

      - alert: BatonRequestsFailing
        expr: |
          sum by (job, gen_ai_request_model) (rate(baton_errors_total{error_type="execution_failed"}[5m]))
          / sum by (job, gen_ai_request_model) (rate(baton_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.gen_ai_request_model }}'s requests fail"
          description: Log lines with the outcome "failed" name the workers and traces.

      - alert: BatonOverloaded
        expr: |
          sum by (job, gen_ai_request_model) (rate(baton_errors_total{error_type="capacity_exceeded"}[5m]))
          / sum by (job, gen_ai_request_model) (rate(baton_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.gen_ai_request_model }}'s requests are refused"
          description: Add replicas, or raise the groups' `max`.

      - alert: BatonSlowFirstToken
        # Five times the default `targets.ttft`.
        expr: |
          histogram_quantile(0.9, sum by (job, gen_ai_request_model, le)
            (rate(gen_ai_server_time_to_first_token_seconds_bucket{job=~"baton.*"}[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of {{ $labels.gen_ai_request_model }}'s requests wait over {{ $value | humanizeDuration }}"
          description: Check the prefix cache hit rate, and add prefill or auto workers if it is normal.

      - alert: BatonSlowTokens
        expr: |
          histogram_quantile(0.9, sum by (job, gen_ai_request_model, le)
            (rate(baton_inter_token_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of {{ $labels.gen_ai_request_model }}'s tokens take over {{ $value | humanizeDuration }}"
          description: Add decode or auto workers, or lower their `step_tokens`.

      - alert: BatonKVPoolFull
        expr: |
          sum by (job, worker) (baton_kv_blocks{tier="device", state="in_use"})
          / sum by (job, worker) (baton_kv_blocks{tier="device"}) > 0.95
          and on (job, worker) baton_sequences{state="waiting"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait for free KV blocks on {{ $labels.worker }}"
          description: Raise its group's `kv_memory`, or add replicas.

      # Running sequences may take only three quarters of the slots.
      - alert: BatonStateSlotsFull
        expr: |
          sum by (job, worker) (baton_state_slots{state="in_use"})
          / sum by (job, worker) (baton_state_slots) > 0.7
          and on (job, worker) baton_sequences{state="waiting"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait for state slots on {{ $labels.worker }}"
          description: Raise its group's `state_share` or `kv_memory`, or add replicas.

      - alert: BatonTransfersFailing
        expr: |
          sum by (job, gen_ai_request_model) (rate(baton_transfers_total{outcome="failed"}[5m]))
          / sum by (job, gen_ai_request_model) (rate(baton_transfers_total[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.gen_ai_request_model }}'s KV transfers fail"
          description: Replies are still correct, but their prompts are computed twice. Run `baton doctor`.

      - alert: BatonFailovers
        expr: increase(baton_failovers_total[10m]) > 0
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.job }} lost a worker that had requests"
          description: The requests continued on other workers. The log says why the worker was lost.

      - alert: BatonQueueOld
        expr: baton_queue_age_seconds > 3600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A batch for {{ $labels.gen_ai_request_model }} has waited {{ $value | humanizeDuration }}"
          description: The queue is paused, or interactive requests leave it no capacity. See `baton batch queue`.

      - alert: BatonDatabaseDown
        expr: baton_database_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} cannot read its database"
          description: Known keys still work, but batches and new keys do not.
