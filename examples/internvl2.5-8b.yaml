# Encoders and decoders scale apart, and video is switched off.
apiVersion: chiasm.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: internvl2.5-8b
spec:
  model:
    source: hf://OpenGVLab/InternVL2_5-8B
    # cacheClaim: model-downloads   # a ReadWriteMany claim, so that only the first pod downloads
  servedNames: [internvl, OpenGVLab/InternVL2_5-8B]
  media:
    limits: {image: 2, video: 0}
  encoder:
    gpus: 1
    autoscaling: {max: 4}
    resources: {requests: {cpu: 4, memory: 8Gi, ephemeral-storage: 24Gi}}
  decoder:
    gpus: 1
    maxModelLen: 8192
    autoscaling: {max: 2}
    resources: {requests: {cpu: 4, memory: 24Gi, ephemeral-storage: 24Gi}}
  rollout:
    checks:
      - name: knows-a-capital
        messages: [{role: user, content: "What is the capital of France?"}]
        expect: {contains: Paris, excludes: sorry}
