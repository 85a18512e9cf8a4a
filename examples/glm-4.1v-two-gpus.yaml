# The language model spans both GPUs, and the tower shares the first. With none to spare, an upgrade stops them first.
apiVersion: chiasm.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: glm-4.1v
spec:
  model:
    source: hf://zai-org/GLM-4.1V-9B-Thinking
  encoder:
    colocate: true
  decoder:
    gpus: 2
    maxModelLen: 32768
    resources: {requests: {cpu: 8, memory: 32Gi, ephemeral-storage: 24Gi}}
  rollout:
    strategy: Recreate
