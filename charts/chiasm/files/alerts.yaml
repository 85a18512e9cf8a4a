# Each alert has a row in docs/operations.md.
groups:
  - name: chiasm
    rules:
      - alert: ChiasmRequestsFailing
        expr: >-
          sum by (model) (rate(chiasm_requests_total{status=~"5.."}[5m]))
          / sum by (model) (rate(chiasm_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $value | humanizePercentage }} of requests fail. Model: {{ $labels.model }}"}
      - alert: ChiasmFirstTokenSlow
        expr: histogram_quantile(0.95, sum by (model, le) (rate(chiasm_time_to_first_token_seconds_bucket[5m]))) > 20
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The p95 time to first token of {{ $labels.model }} is {{ $value | humanizeDuration }}."}
      - alert: ChiasmDecodersLost
        expr: sum by (model) (rate(chiasm_resumptions_total[10m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations: {summary: "Decoders of {{ $labels.model }} keep failing in the middle of requests."}
      - alert: ChiasmKvCacheShort
        expr: sum by (model) (rate(chiasm_decoder_preemptions_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The KV cache of {{ $labels.model }} is full, so sequences keep being preempted."}
      - alert: ChiasmEncodersBehind
        expr: avg by (model) (chiasm_encoder_units_queued) > 200
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Encoders of {{ $labels.model }} average {{ $value | humanize }} queued tiles or other units."}
      - alert: ChiasmModelNotReady
        expr: max by (model_namespace, model) (chiasm_model_condition{type="Ready", reason!="Stopped"}) == 0
        for: 15m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.model_namespace }}/{{ $labels.model }} is not ready."}
      - alert: ChiasmRolloutHeld
        expr: max by (model_namespace, model) (chiasm_model_condition{type="UpToDate", reason=~"Held|RolledBack"}) == 0
        labels: {severity: warning}
        annotations: {summary: "A new revision of {{ $labels.model_namespace }}/{{ $labels.model }} failed its rollout."}
      - alert: ChiasmReconcilesFailing
        expr: sum(rate(chiasm_operator_reconciles_total{outcome="error"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The operator keeps failing to reconcile."}
      - alert: ChiasmNoOperator
        expr: absent(chiasm_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No operator is the leader, so no model can roll out, autoscale or wake up."}
