apiVersion: chiasm.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: smolvlm
spec:
  model:
    source: hf://HuggingFaceTB/SmolVLM-256M-Instruct
  media: {maxTiles: 3} # each tile takes a CPU core seconds
  encoder: {resources: {requests: {cpu: 1, memory: 1Gi}}}
  decoder: {resources: {requests: {cpu: 1, memory: 2Gi}}, kvCacheTokens: 16384}
