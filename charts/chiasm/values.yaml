image:
  # The three images are REPOSITORY:TAG-control, -cpu and -cuda. The README shows how to build them.
  repository: chiasm
  # Default: the chart's appVersion. Another tag starts a checked rollout of each model that pins no image.
  tag: ""
  # Whole references, each in place of one of the three.
  control: ""
  cpu: ""
  cuda: ""
  # For the operator and the gateway. A model's pods take theirs from podOverrides.
  pullPolicy: IfNotPresent
  # Names of Secrets. They must also exist in each model's namespace. A change rolls every model.
  pullSecrets: []

# Empty for the whole cluster. With a namespace, the chart creates only Roles.
watchNamespace: ""

# text or json, for every part. A change rolls every model.
logFormat: text

tls:
  # Mutual TLS on gRPC: a Secret with ca.crt, tls.crt and tls.key, for the name chiasm.internal. It must exist here and
  # in each model's namespace. Setting or clearing it takes each running model out of service until it has rolled.
  secretName: ""

monitoring:
  # PodMonitors and a PrometheusRule, which need the Prometheus operator's CRDs.
  podMonitors: false
  alerts: false
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  # For all three, such as the label that your Prometheus selects by.
  labels: {}
  # An OpenTelemetry collector, such as http://collector.monitoring:4317. A change rolls every model.
  tracesEndpoint: ""

operator:
  # One leads, and the others stand by.
  replicas: 1
  # Flags of `chiasm operator`, in camelCase.
  settings:
    maxRollouts: 1
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 1Gi}
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

gateway:
  replicas: 2
  apiKeys:
    # A Secret whose key holds API keys with white space between. With none, anyone who reaches the gateway may use it.
    secretName: ""
    key: api-keys
  # Flags of `chiasm gateway`, in camelCase, such as allowedMediaDomains: [images.example.com].
  settings: {}
  # How long a stopping gateway may finish its requests.
  drainSeconds: 120
  service:
    type: ClusterIP
    port: 80
    annotations: {}
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

networkPolicy:
  # For the gateway and the operator, and one from the operator for each model.
  enabled: true
  # Who may reach the gateway, as NetworkPolicy peers. Empty for anyone.
  gatewayFrom: []

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecretName: ""
  # Raise your controller's limits on the size of a body and on the wait for a reply here.
  annotations: {}

httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []
