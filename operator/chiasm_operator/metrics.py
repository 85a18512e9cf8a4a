"""Declares the operator's Prometheus metrics. Only the leader reconciles, so only its counters move."""

from prometheus_client import Counter, Gauge, Histogram

from chiasm.telemetry.metrics import BRIEF_SECONDS

LEADER = Gauge("chiasm_operator_leader", "1 in the operator replica that is the leader, and 0 in a standby.")
RECONCILES = Counter(
    "chiasm_operator_reconciles", "Reconcile passes, by outcome: ok, stale (lost a write race) or error.", ["outcome"]
)
RECONCILE_SECONDS = Histogram(
    "chiasm_operator_reconcile_seconds", "Duration of one reconcile pass over a model.", buckets=BRIEF_SECONDS
)
EVENTS = Counter("chiasm_operator_events", "Kubernetes events posted, by reason, such as Promoted or Held.", ["reason"])
