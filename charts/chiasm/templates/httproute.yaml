{{- if .Values.httpRoute.enabled }}
{{- $own := list . "gateway" }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "chiasm.metadata" $own | nindent 2 }}
spec:
  parentRefs: {{ toJson .Values.httpRoute.parentRefs }}
  {{- with .Values.httpRoute.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - backendRefs:
        - {name: {{ include "chiasm.name" $own }}, port: {{ .Values.gateway.service.port }}}
      # No timeout, so that a long answer is not cut off.
      timeouts: {request: 0s}
{{- end }}
