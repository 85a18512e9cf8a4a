{{- $monitoring := .Values.monitoring }}
{{- define "chiasm.monitoring.metadata" -}}
{{- $metadata := include "chiasm.metadata" (list .root .name) | fromYaml }}
{{- $_ := merge $metadata.labels .root.Values.monitoring.labels (.labels | default dict) }}
{{- toJson $metadata }}
{{- end }}
{{- if $monitoring.podMonitors }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ include "chiasm.monitoring.metadata" (dict "root" . "name" "control") }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: chiasm
      app.kubernetes.io/instance: {{ quote .Release.Name }}
  podMetricsEndpoints:
    - port: metrics
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ include "chiasm.monitoring.metadata" (dict "root" . "name" "models") }}
spec:
  {{- with .Values.watchNamespace }}
  namespaceSelector: {matchNames: [{{ quote . }}]}
  {{- else }}
  namespaceSelector: {any: true}
  {{- end }}
  selector:
    matchExpressions:
      - {key: chiasm.dev/role, operator: In, values: [decoder, encoder]}
  podMetricsEndpoints:
    {{- range list "metrics" "metrics-2" }}
    - port: {{ . }}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_chiasm_dev_model], targetLabel: model}
        - {sourceLabels: [__meta_kubernetes_pod_label_chiasm_dev_revision], targetLabel: revision}
    {{- end }}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ include "chiasm.monitoring.metadata" (dict "root" . "name" "alerts") }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{ include "chiasm.monitoring.metadata" (dict "root" . "name" "board" "labels" (dict "grafana_dashboard" "1")) }}
data:
  chiasm.json: {{ .Files.Get "files/dashboard.yaml" | fromYaml | toJson | quote }}
{{- end }}
