# The chart turns this into Grafana's JSON.
uid: chiasm
title: Chiasm
schemaVersion: 39
refresh: 30s
time: {from: now-1h, to: now}
templating:
  list:
    - {name: source, label: Prometheus, type: datasource, query: prometheus}
    - name: model
      label: Model
      type: query
      datasource: &source {type: prometheus, uid: "${source}"}
      query: label_values(model)
      refresh: 2
      multi: true
      includeAll: true
      allValue: .*
      current: {text: All, value: $__all}
panels:
  - title: Requests
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 0, w: 8, h: 8}
    fieldConfig: {defaults: {unit: reqps, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{model}} {{status}}"
        expr: sum by (model, status) (rate(chiasm_requests_total{model=~"$model"}[$__rate_interval]))
  - title: Time to first token, 95th percentile
    type: timeseries
    datasource: *source
    gridPos: {x: 8, "y": 0, w: 8, h: 8}
    fieldConfig: {defaults: {unit: s, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{model}}"
        expr: >-
          histogram_quantile(0.95,
          sum by (model, le) (rate(chiasm_time_to_first_token_seconds_bucket{model=~"$model"}[$__rate_interval])))
  - title: Inter-token latency, 95th percentile
    type: timeseries
    datasource: *source
    gridPos: {x: 16, "y": 0, w: 8, h: 8}
    fieldConfig: {defaults: {unit: s, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{model}}"
        expr: >-
          histogram_quantile(0.95,
          sum by (model, le) (rate(chiasm_decoder_inter_token_seconds_bucket{model=~"$model"}[$__rate_interval])))
  - title: Tokens per second
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 8, w: 8, h: 8}
    fieldConfig: {defaults: {unit: short, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{model}} generated"
        expr: sum by (model) (rate(chiasm_decoder_generated_tokens_total{model=~"$model"}[$__rate_interval]))
      - refId: B
        legendFormat: "{{model}} prompt"
        expr: sum by (model) (rate(chiasm_decoder_prompt_tokens_total{model=~"$model"}[$__rate_interval]))
  - title: Sequences
    type: timeseries
    datasource: *source
    gridPos: {x: 8, "y": 8, w: 8, h: 8}
    fieldConfig: {defaults: {unit: short, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{model}} running"
        expr: sum by (model) (chiasm_decoder_sequences_running{model=~"$model"})
      - refId: B
        legendFormat: "{{model}} waiting"
        expr: sum by (model) (chiasm_decoder_sequences_waiting{model=~"$model"})
  - title: Waiting time, 95th percentile
    type: timeseries
    datasource: *source
    gridPos: {x: 16, "y": 8, w: 8, h: 8}
    fieldConfig: {defaults: {unit: s, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{model}} in the queue"
        expr: >-
          histogram_quantile(0.95,
          sum by (model, le) (rate(chiasm_decoder_queue_seconds_bucket{model=~"$model"}[$__rate_interval])))
      - refId: B
        legendFormat: "{{model}} for embeddings"
        expr: >-
          histogram_quantile(0.95,
          sum by (model, le) (rate(chiasm_decoder_embedding_wait_seconds_bucket{model=~"$model"}[$__rate_interval])))
  - title: KV cache in use
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 16, w: 8, h: 8}
    fieldConfig: {defaults: {unit: percentunit, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{model}}"
        expr: >-
          sum by (model) (chiasm_decoder_kv_blocks_used{model=~"$model"})
          / sum by (model) (chiasm_decoder_kv_blocks{model=~"$model"})
  - title: Cache hits
    type: timeseries
    datasource: *source
    gridPos: {x: 8, "y": 16, w: 8, h: 8}
    fieldConfig: {defaults: {unit: percentunit, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{model}} prefixes"
        expr: >-
          sum by (model) (rate(chiasm_decoder_cached_tokens_total{model=~"$model"}[$__rate_interval]))
          / sum by (model) (rate(chiasm_decoder_prompt_tokens_total{model=~"$model"}[$__rate_interval]))
      - refId: B
        legendFormat: "{{model}} embeddings"
        expr: >-
          sum by (model) (rate(chiasm_encoder_units_cached_total{model=~"$model"}[$__rate_interval]))
          / (sum by (model) (rate(chiasm_encoder_units_cached_total{model=~"$model"}[$__rate_interval]))
          + sum by (model) (rate(chiasm_encoder_units_encoded_total{model=~"$model"}[$__rate_interval])))
  - title: Preemptions and resumptions
    type: timeseries
    datasource: *source
    gridPos: {x: 16, "y": 16, w: 8, h: 8}
    fieldConfig: {defaults: {unit: ops, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{model}} preempted"
        expr: sum by (model) (rate(chiasm_decoder_preemptions_total{model=~"$model"}[$__rate_interval]))
      - refId: B
        legendFormat: "{{model}} resumed"
        expr: sum by (model) (rate(chiasm_resumptions_total{model=~"$model"}[$__rate_interval]))
  - title: Encoder queue (tiles and other units)
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 24, w: 8, h: 8}
    fieldConfig: {defaults: {unit: short, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{model}}"
        expr: sum by (model) (chiasm_encoder_units_queued{model=~"$model"})
  - title: Encoder latency, 95th percentile
    type: timeseries
    datasource: *source
    gridPos: {x: 8, "y": 24, w: 8, h: 8}
    fieldConfig: {defaults: {unit: s, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{model}} per file"
        expr: >-
          histogram_quantile(0.95,
          sum by (model, le) (rate(chiasm_encoder_encode_seconds_bucket{model=~"$model"}[$__rate_interval])))
      - refId: B
        legendFormat: "{{model}} per batch"
        expr: >-
          histogram_quantile(0.95,
          sum by (model, le) (rate(chiasm_encoder_batch_seconds_bucket{model=~"$model"}[$__rate_interval])))
  - title: Bytes buffered by gateways
    type: timeseries
    datasource: *source
    gridPos: {x: 16, "y": 24, w: 8, h: 8}
    fieldConfig: {defaults: {unit: bytes, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{instance}}"
        expr: chiasm_buffered_bytes
  - title: Models by rollout state
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 32, w: 8, h: 8}
    fieldConfig: {defaults: {unit: short, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{reason}}"
        expr: count by (reason) (chiasm_model_condition{type="UpToDate"})
  - title: Operator events
    type: timeseries
    datasource: *source
    gridPos: {x: 8, "y": 32, w: 8, h: 8}
    fieldConfig: {defaults: {unit: ops, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{reason}}"
        expr: sum by (reason) (rate(chiasm_operator_events_total[$__rate_interval]))
  - title: Reconciles
    type: timeseries
    datasource: *source
    gridPos: {x: 16, "y": 32, w: 8, h: 8}
    fieldConfig: {defaults: {unit: ops, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{outcome}}"
        expr: sum by (outcome) (rate(chiasm_operator_reconciles_total[$__rate_interval]))
