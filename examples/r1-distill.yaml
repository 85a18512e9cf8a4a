# A text model, so it gets no encoder. After 15 idle minutes it gives up its GPU, and a request wakes it.
apiVersion: chiasm.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: r1-distill
spec:
  model:
    source: hf://deepseek-ai/DeepSeek-R1-Distill-Qwen-7B
  decoder:
    gpus: 1
    maxModelLen: 32768
    autoscaling: {min: 0, max: 2, scaleDownSeconds: 900}
    resources: {requests: {cpu: 4, memory: 24Gi, ephemeral-storage: 24Gi}}
  rollout:
    checks:
      - name: multiplies
        messages: [{role: user, content: "What is 17 * 23?"}]
        maxTokens: 1024 # room for the reasoning
        expect: {contains: "391", excludes: </think>}
