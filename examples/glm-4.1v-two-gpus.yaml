# One GPU for the tower and one for the language model. With none to spare, an upgrade stops both first.
apiVersion: chiasm.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: glm-4.1v
spec:
  model:
    source: hf://zai-org/GLM-4.1V-9B-Thinking
  encoder:
    gpus: 1
    resources: {requests: {cpu: 4, memory: 8Gi, ephemeral-storage: 24Gi}}
  decoder:
    gpus: 1
    maxModelLen: 32768
    resources: {requests: {cpu: 4, memory: 24Gi, ephemeral-storage: 24Gi}}
  rollout:
    strategy: Recreate
