# Written by `make docs`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: modeldeployments.chiasm.dev
spec:
  group: chiasm.dev
  scope: Namespaced
  names:
    kind: ModelDeployment
    plural: modeldeployments
    singular: modeldeployment
    shortNames:
    - mdl
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.decoder.replicas
        statusReplicasPath: .status.decoder.replicas
        labelSelectorPath: .status.decoder.selector
    additionalPrinterColumns:
    - name: Ready
      jsonPath: .status.conditions[?(@.type=="Ready")].status
      type: string
      priority: 0
    - name: State
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
      type: string
      priority: 0
    - name: Rollout
      jsonPath: .status.conditions[?(@.type=="UpToDate")].reason
      type: string
      priority: 0
    - name: Decoders
      jsonPath: .status.decoder.ready
      type: integer
      priority: 0
    - name: Encoders
      jsonPath: .status.encoder.ready
      type: integer
      priority: 0
    - name: Revision
      jsonPath: .status.active.name
      type: string
      priority: 0
    - name: Candidate
      jsonPath: .status.candidate.name
      type: string
      priority: 1
    - name: Source
      jsonPath: .spec.model.source
      type: string
      priority: 1
    - name: Age
      jsonPath: .metadata.creationTimestamp
      type: date
      priority: 0
    schema:
      openAPIV3Schema:
        type: object
        description: A model that Chiasm serves.
        required:
        - spec
        properties:
          spec:
            description: What to serve, and how.
            required:
            - model
            type: object
            x-kubernetes-validations:
            - message: model.quantization int8 runs only on CPUs, at float32 or bfloat16
              rule: self.model.quantization != 'int8' || (self.model.dtype != 'float16' && self.decoder.gpus == 0 && (!has(self.encoder)
                || !has(self.encoder.gpus) || self.encoder.gpus == 0))
            - message: media.limits allows no media, so leave encoder out
              rule: '!has(self.encoder) || !has(self.media) || !has(self.media.limits) || !has(self.media.limits.image) ||
                !has(self.media.limits.video) || self.media.limits.image + self.media.limits.video > 0'
            properties:
              model:
                required:
                - source
                type: object
                x-kubernetes-validations:
                - message: source must be hf://owner/model or pvc://claim/path; a branch or commit goes in revision
                  rule: self.source.matches('^(hf://[A-Za-z0-9_][A-Za-z0-9_.-]*(/[A-Za-z0-9_][A-Za-z0-9_.-]*)?|pvc://[a-z0-9]([-a-z0-9.]*[a-z0-9])?(/.*)?)$')
                - message: source must not climb with ..
                  rule: '!self.source.matches(''/[.][.](/|$)'')'
                - message: revision, tokenSecret, cacheClaim and hub apply only to an hf:// source
                  rule: self.source.startsWith('hf://') || !(has(self.revision) || has(self.tokenSecret) || has(self.cacheClaim)
                    || has(self.hub))
                description: The checkpoint.
                properties:
                  dtype:
                    description: The precision. auto is the fastest on this machine.
                    enum:
                    - auto
                    - float32
                    - bfloat16
                    - float16
                    type: string
                    default: auto
                  quantization:
                    description: 'int8 rounds the matrices of tower and decoder as they load, on CPUs only. AWQ and FP8 checkpoints
                      need no flag: awq and fp8 only refuse any other.'
                    enum:
                    - none
                    - int8
                    - awq
                    - fp8
                    type: string
                    default: none
                  loadFormat:
                    description: dummy serves a config with random weights, to measure speed and memory.
                    enum:
                    - auto
                    - safetensors
                    - dummy
                    type: string
                    default: auto
                  stuckTimeout:
                    description: Seconds in one layer of the model, after which a service exits.
                    maximum: 86400
                    minimum: 1
                    type: integer
                    default: 120
                  source:
                    description: hf://owner/model, or pvc://claim/path for a folder on a volume.
                    maxLength: 1024
                    type: string
                  revision:
                    maxLength: 255
                    pattern: ^[A-Za-z0-9_][^\s]*$
                    type: string
                    description: 'A branch, tag or full commit. Each revision pins it to a commit. Default: main.'
                  tokenSecret:
                    required:
                    - name
                    type: object
                    description: A token, for a private or gated model.
                    properties:
                      name:
                        description: A Secret in this namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                      key:
                        description: The key that holds the token.
                        maxLength: 253
                        pattern: ^[-._a-zA-Z0-9]+$
                        type: string
                        default: token
                  cacheClaim:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                    description: 'A ReadWriteMany claim that keeps downloads. Default: each pod downloads its own.'
                  hub:
                    type: object
                    description: How to reach the Hub from a closed network.
                    properties:
                      mirror:
                        maxLength: 2048
                        pattern: ^https?://[^\s/?#]+(/[^\s?#]*)?$
                        type: string
                        description: A server to use in place of https://huggingface.co.
                      proxy:
                        maxLength: 2048
                        pattern: ^https?://[^\s/?#]+(/[^\s?#]*)?$
                        type: string
                        description: An HTTP proxy through which to reach it.
                      caConfigMap:
                        required:
                        - name
                        type: object
                        description: The only authorities to trust for it.
                        properties:
                          name:
                            description: A ConfigMap in this namespace.
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                            type: string
                          key:
                            description: The key that holds the certificates, as PEM.
                            maxLength: 253
                            pattern: ^[-._a-zA-Z0-9]+$
                            type: string
                            default: ca.crt
              servedNames:
                description: 'The names that clients ask for. Default: the resource''s name.'
                items:
                  maxLength: 253
                  pattern: ^[!-~]+$
                  type: string
                maxItems: 16
                type: array
                x-kubernetes-list-type: set
              image:
                pattern: ^\S+$
                type: string
                description: 'Pins both roles'' image. Default: the operator''s, for CPU or CUDA.'
              media:
                type: object
                description: Pictures and videos.
                properties:
                  maxTiles:
                    exclusiveMinimum: true
                    type: integer
                    description: 'The most tiles for one image, its overview included. Encoder and decoder must agree on it.
                      Where a model has no tiles, one counts as 448x448 pixels. Default: what the checkpoint uses.'
                    minimum: 0
                  maxVideoFrames:
                    description: The most frames taken from one video. Encoder and decoder must agree on it.
                    exclusiveMinimum: true
                    type: integer
                    minimum: 0
                    default: 256
                  placement:
                    description: 'Where a message''s media goes: as the model''s makers put it, before the text, or as sent.'
                    enum:
                    - model
                    - first
                    - as-written
                    type: string
                    default: model
                  limits:
                    type: object
                    description: With both at 0 there is no encoder.
                    properties:
                      image:
                        maximum: 10000
                        minimum: 0
                        type: integer
                        description: 'The most pictures in a request. Default: 16.'
                      video:
                        maximum: 10000
                        minimum: 0
                        type: integer
                        description: 'The most videos in a request. Default: 2.'
              parsers:
                type: object
                x-kubernetes-validations:
                - message: reasoningStart and reasoningEnd go together
                  rule: has(self.reasoningStart) == has(self.reasoningEnd)
                - message: give either reasoning or tags of your own
                  rule: '!has(self.reasoningStart) || self.reasoning == ''auto'''
                description: How reasoning and tool calls are told from the answer.
                properties:
                  reasoningStart:
                    type: string
                    description: A tag of your own that opens reasoning.
                  reasoningEnd:
                    type: string
                    description: The tag that closes it.
                  reasoning:
                    description: How reasoning is marked; none returns the raw text. One of auto, none, glm41v, think, marco_o1,
                      kimi, deepseek_r1, qwen3, glm45.
                    enum:
                    - auto
                    - none
                    - glm41v
                    - think
                    - marco_o1
                    - kimi
                    - deepseek_r1
                    - qwen3
                    - glm45
                    type: string
                    default: auto
                  toolCalls:
                    description: How tool calls are written; none refuses tools. One of auto, none, glm45, deepseek, internlm,
                      hermes, llama3, glm4, deepseek_v3, llama3_json.
                    enum:
                    - auto
                    - none
                    - glm45
                    - deepseek
                    - internlm
                    - hermes
                    - llama3
                    - glm4
                    - deepseek_v3
                    - llama3_json
                    type: string
                    default: auto
              encoder:
                type: object
                x-kubernetes-validations:
                - message: 'a colocated encoder has no pods of its own: set replicas, GPUs, resources and placement on the
                    decoder'
                  rule: '!self.colocate || (self.replicas == 1 && !has(self.gpus) && !has(self.autoscaling) && !has(self.resources)
                    && !has(self.nodeSelector) && !has(self.tolerations) && !has(self.affinity) && !has(self.topologySpreadConstraints)
                    && !has(self.podOverrides))'
                description: 'Left out: one, if the checkpoint has a vision tower.'
                properties:
                  replicas:
                    description: How many pods. With autoscaling, the number to go on from.
                    maximum: 10000
                    minimum: 0
                    type: integer
                    default: 1
                  gpuResource:
                    description: The resource that gpus asks for.
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?/[-A-Za-z0-9_.]+$
                    type: string
                    default: nvidia.com/gpu
                  resources:
                    type: object
                    x-kubernetes-validations: &id001
                    - message: ask for GPUs with gpus, which also chooses the image
                      rule: '!has(self.requests) || !(''nvidia.com/gpu'' in self.requests || ''amd.com/gpu'' in self.requests)'
                    - message: ask for GPUs with gpus, which also chooses the image
                      rule: '!has(self.limits) || !(''nvidia.com/gpu'' in self.limits || ''amd.com/gpu'' in self.limits)'
                    description: CPU and memory.
                    properties:
                      requests:
                        additionalProperties:
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$
                          x-kubernetes-int-or-string: true
                        description: As for a container. Write 0.5 as 500m.
                        maxProperties: 16
                        type: object
                      limits:
                        additionalProperties:
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$
                          x-kubernetes-int-or-string: true
                        description: As for a container. GPUs go in gpus.
                        maxProperties: 16
                        type: object
                  nodeSelector:
                    additionalProperties:
                      type: string
                    description: As for a pod.
                    type: object
                  tolerations:
                    description: As for a pod.
                    items:
                      type: object
                      properties:
                        key:
                          type: string
                          description: 'The taint''s key. Default: any.'
                        operator:
                          enum: &id002
                          - Equal
                          - Exists
                          type: string
                          description: How values are compared.
                        value:
                          type: string
                          description: The taint's value.
                        effect:
                          enum: &id003
                          - NoSchedule
                          - PreferNoSchedule
                          - NoExecute
                          type: string
                          description: The taint's effect.
                        tolerationSeconds:
                          type: integer
                          description: How long NoExecute is borne.
                    type: array
                  affinity:
                    description: As for a pod.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  topologySpreadConstraints:
                    description: As for a pod.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  podOverrides:
                    type: object
                    description: Merged into the pod template last.
                    properties:
                      metadata:
                        description: Labels and annotations.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      spec:
                        description: A part of a pod's spec. The container is named after its role.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                  embeddingCacheMib:
                    description: Each encoder's room for finished tiles.
                    minimum: 0
                    type: integer
                    default: 256
                  mediaCacheMib:
                    description: Each encoder's room for image files, which then need not be sent again.
                    minimum: 0
                    type: integer
                    default: 128
                  maxBatchTiles:
                    exclusiveMinimum: true
                    type: integer
                    description: 'The most tiles in one pass of the tower. Default: 4 on a CPU, 16 on a GPU.'
                    minimum: 0
                  maxBatchMib:
                    description: The tower's working memory for one pass. A larger tile goes alone.
                    exclusiveMinimum: true
                    type: integer
                    minimum: 0
                    default: 1024
                  maxImagePixels:
                    description: A larger image is refused from its header.
                    exclusiveMinimum: true
                    type: integer
                    minimum: 0
                    default: 120000000
                  mediaMemoryMib:
                    description: Memory for the processes that decode images and videos. Files wait their turn for it, and
                      one that needs more than a quarter is decoded with no other of its kind.
                    minimum: 256
                    type: integer
                    default: 2048
                  mediaDecodeTimeout:
                    description: Seconds of processor time allowed for decoding one image or video.
                    minimum: 1
                    type: integer
                    default: 120
                  gpus:
                    maximum: 1
                    minimum: 0
                    type: integer
                    description: 'Default: 1 if the decoder has any, and then also its gpuResource, nodeSelector and tolerations.'
                  colocate:
                    description: Run it in the decoder's container, on its first GPU.
                    type: boolean
                    default: false
                  autoscaling:
                    type: object
                    x-kubernetes-validations:
                    - message: max is required, unless mode is external
                      rule: self.mode == 'external' || has(self.max)
                    - message: with external, the HPA has min and max
                      rule: self.mode != 'external' || (!has(self.max) && !has(self.min))
                    - message: min must not be above max
                      rule: '!has(self.min) || !has(self.max) || self.min <= self.max'
                    description: Follows the queued units.
                    properties:
                      mode:
                        description: external leaves the Deployment's replicas to an HPA or KEDA.
                        enum:
                        - operator
                        - external
                        type: string
                        default: operator
                      min:
                        maximum: 10000
                        minimum: 0
                        type: integer
                        description: 'With 0 it sleeps when idle, and a request wakes it. Default: 1.'
                      max:
                        maximum: 10000
                        minimum: 1
                        type: integer
                        description: The most replicas.
                      scaleUpSeconds:
                        description: How long load must last before replicas are added.
                        maximum: 604800
                        minimum: 1
                        type: integer
                        default: 10
                      scaleDownSeconds:
                        description: How long it must be gone before they are removed.
                        maximum: 604800
                        minimum: 1
                        type: integer
                        default: 300
                      targetQueue:
                        description: Queued units, such as tiles, for each replica.
                        minimum: 1
                        type: integer
                        default: 32
              decoder:
                type: object
                x-kubernetes-validations:
                - message: kvCacheTokens must hold one request of maxModelLen
                  rule: '!has(self.maxModelLen) || !has(self.kvCacheTokens) || self.kvCacheTokens >= self.maxModelLen'
                description: The language model.
                default: {}
                properties:
                  replicas:
                    description: How many pods. With autoscaling, the number to go on from.
                    maximum: 10000
                    minimum: 0
                    type: integer
                    default: 1
                  gpuResource:
                    description: The resource that gpus asks for.
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?/[-A-Za-z0-9_.]+$
                    type: string
                    default: nvidia.com/gpu
                  resources:
                    type: object
                    x-kubernetes-validations: *id001
                    description: CPU and memory.
                    properties:
                      requests:
                        additionalProperties:
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$
                          x-kubernetes-int-or-string: true
                        description: As for a container. Write 0.5 as 500m.
                        maxProperties: 16
                        type: object
                      limits:
                        additionalProperties:
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$
                          x-kubernetes-int-or-string: true
                        description: As for a container. GPUs go in gpus.
                        maxProperties: 16
                        type: object
                  nodeSelector:
                    additionalProperties:
                      type: string
                    description: As for a pod.
                    type: object
                  tolerations:
                    description: As for a pod.
                    items:
                      type: object
                      properties:
                        key:
                          type: string
                          description: 'The taint''s key. Default: any.'
                        operator:
                          enum: *id002
                          type: string
                          description: How values are compared.
                        value:
                          type: string
                          description: The taint's value.
                        effect:
                          enum: *id003
                          type: string
                          description: The taint's effect.
                        tolerationSeconds:
                          type: integer
                          description: How long NoExecute is borne.
                    type: array
                  affinity:
                    description: As for a pod.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  topologySpreadConstraints:
                    description: As for a pod.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  podOverrides:
                    type: object
                    description: Merged into the pod template last.
                    properties:
                      metadata:
                        description: Labels and annotations.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      spec:
                        description: A part of a pod's spec. The container is named after its role.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                  maxModelLen:
                    minimum: 2
                    type: integer
                    description: 'The most tokens in a prompt and its answer. Default: the checkpoint''s.'
                  maxNumSeqs:
                    description: The most sequences in one step.
                    exclusiveMinimum: true
                    type: integer
                    minimum: 0
                    default: 256
                  maxQueuedRequests:
                    description: A decoder holds this many requests beyond --max-num-seqs, of text and with media each. More
                      get a 503.
                    minimum: 0
                    type: integer
                    default: 1024
                  maxEncodingRequests:
                    exclusiveMinimum: true
                    type: integer
                    description: 'A decoder holds this many requests with media that have no first token yet. More get a 503.
                      Default: as many as it holds with media.'
                    minimum: 0
                  maxBufferedMib:
                    description: Memory for the bodies, media, prompts and unsent replies of all requests in one gateway or
                      decoder. When it is full, requests that need more than 64 KiB get a 503.
                    exclusiveMinimum: true
                    type: integer
                    minimum: 0
                    default: 1024
                  maxEmbeddingMib:
                    description: Memory for the image and video embeddings that a decoder holds. Requests wait their turn
                      for it, and one that needs more runs alone.
                    exclusiveMinimum: true
                    type: integer
                    minimum: 0
                    default: 1024
                  grammarMemoryMib:
                    description: Memory for the processes that enforce JSON schemas and tool calls. Half is for compiling
                      and caching grammars, and half for running requests.
                    minimum: 64
                    type: integer
                    default: 1024
                  grammarTimeout:
                    description: Seconds of processor time allowed for compiling a request's grammar, and for each of its
                      steps.
                    minimum: 1
                    type: integer
                    default: 10
                  maxNumBatchedTokens:
                    exclusiveMinimum: true
                    type: integer
                    description: 'The most tokens in one step. Default: 256 on a CPU, 8192 on a GPU.'
                    minimum: 0
                  blockSize:
                    description: Tokens in one block of the KV cache.
                    maximum: 1024
                    minimum: 1
                    type: integer
                    default: 16
                  kvCacheTokens:
                    exclusiveMinimum: true
                    type: integer
                    description: 'The size of the KV cache, in tokens. Default on a CPU: a quarter of the free memory up to
                      4 GiB, or one full context if that is more.'
                    minimum: 0
                  gpuMemoryUtilization:
                    description: The share of a GPU's memory that may be in use once the KV cache is made.
                    exclusiveMinimum: true
                    maximum: 1
                    type: number
                    minimum: 0
                    default: 0.9
                  enforceEager:
                    description: Decode on a GPU without CUDA graphs.
                    type: boolean
                    default: false
                  chatTemplate:
                    type: string
                    description: A Jinja template, or a file with one, to use in place of the checkpoint's.
                  gpus:
                    description: For each pod. It is also the tensor-parallel size.
                    maximum: 64
                    minimum: 0
                    type: integer
                    default: 0
                  autoscaling:
                    type: object
                    x-kubernetes-validations:
                    - message: max is required, unless mode is external
                      rule: self.mode == 'external' || has(self.max)
                    - message: with external, the HPA has min and max
                      rule: self.mode != 'external' || (!has(self.max) && !has(self.min))
                    - message: min must not be above max
                      rule: '!has(self.min) || !has(self.max) || self.min <= self.max'
                    description: Follows the queue and the KV cache.
                    properties:
                      mode:
                        description: external leaves the Deployment's replicas to an HPA or KEDA.
                        enum:
                        - operator
                        - external
                        type: string
                        default: operator
                      min:
                        maximum: 10000
                        minimum: 0
                        type: integer
                        description: 'With 0 it sleeps when idle, and a request wakes it. Default: 1.'
                      max:
                        maximum: 10000
                        minimum: 1
                        type: integer
                        description: The most replicas.
                      scaleUpSeconds:
                        description: How long load must last before replicas are added.
                        maximum: 604800
                        minimum: 1
                        type: integer
                        default: 10
                      scaleDownSeconds:
                        description: How long it must be gone before they are removed.
                        maximum: 604800
                        minimum: 1
                        type: integer
                        default: 300
                      targetQueue:
                        description: Sequences waiting for each replica.
                        minimum: 1
                        type: integer
                        default: 4
                      targetKvUse:
                        description: The share of each KV cache in use.
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        minimum: 0
                        default: 0.7
              drainSeconds:
                description: How long a stopping pod may finish its requests.
                maximum: 604800
                minimum: 1
                type: integer
                default: 120
              rollout:
                type: object
                description: How one revision replaces another.
                properties:
                  strategy:
                    description: Surge starts a revision beside the active one. Recreate stops that one first.
                    enum:
                    - Surge
                    - Recreate
                    type: string
                    default: Surge
                  checks:
                    description: Requests to compare revisions on, besides the built-in ones.
                    items:
                      required:
                      - name
                      - messages
                      type: object
                      properties:
                        name:
                          description: Shown when it fails.
                          maxLength: 63
                          pattern: ^[A-Za-z0-9][A-Za-z0-9 ._-]*$
                          type: string
                        messages:
                          description: As in a chat completion.
                          items:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          minItems: 1
                          type: array
                        options:
                          description: More fields of the request, such as tools.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        maxTokens:
                          description: The longest answer, with its reasoning.
                          maximum: 8192
                          minimum: 1
                          type: integer
                          default: 256
                        expect:
                          type: object
                          x-kubernetes-validations:
                          - message: expect is empty
                            rule: has(self.contains) || has(self.excludes) || has(self.equals)
                          description: What must hold of the answer, whatever the model.
                          properties:
                            contains:
                              maxLength: 4096
                              minLength: 1
                              type: string
                              description: Text that the answer must have, in any case.
                            excludes:
                              maxLength: 4096
                              minLength: 1
                              type: string
                              description: Text that it must not have, in any case.
                            equals:
                              maxLength: 4096
                              minLength: 1
                              type: string
                              description: The whole answer, apart from spaces around it.
                    maxItems: 32
                    type: array
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                  tolerance:
                    description: How far the log-probability of any token of a recorded answer may move, in nats.
                    minimum: 0
                    type: number
                    default: 0.25
                  progressDeadlineSeconds:
                    description: How long a revision may take to start and be checked, before Recreate rolls it back.
                    maximum: 604800
                    minimum: 1
                    type: integer
                    default: 3600
          status:
            description: What the operator has made of it.
            type: object
            properties:
              observedGeneration:
                description: The generation that the operator last acted on.
                type: integer
              conditions:
                description: How the model is, and why.
                items:
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  type: object
                  properties:
                    type:
                      description: Ready, UpToDate or Degraded.
                      type: string
                    status:
                      description: True or False.
                      type: string
                    reason:
                      description: The cause, in one word.
                      type: string
                    message:
                      description: The cause, in full.
                      type: string
                    observedGeneration:
                      description: The generation that it describes.
                      type: integer
                    lastTransitionTime:
                      description: When its status last changed.
                      format: date-time
                      type: string
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              active:
                required: &id004
                - name
                - number
                - phase
                - since
                - specDigest
                - source
                - image
                - servedNames
                type: object
                description: The revision that gets the traffic.
                properties:
                  name:
                    description: The value of its chiasm.dev/revision label.
                    type: string
                  number:
                    description: Counts from 1.
                    type: integer
                  phase:
                    description: Queued, Recording, Starting, Checking, Held, RolledBack, Active or Draining.
                    type: string
                  since:
                    description: When it entered that phase. Checking counts from Starting.
                    format: date-time
                    type: string
                  specDigest:
                    description: Of the images, and of the parts of the spec that decide its pods.
                    type: string
                  source:
                    description: The model's source.
                    type: string
                  ref:
                    type: string
                    description: The branch, tag or commit that was asked for.
                  commit:
                    type: string
                    description: The commit that it is pinned to.
                  image:
                    description: The decoder's image.
                    type: string
                  servedNames:
                    description: The names that it answers to.
                    items:
                      type: string
                    minItems: 1
                    type: array
                  takesMedia:
                    type: boolean
                    description: Whether it needs an encoder, once that is known.
                  colocated:
                    description: Whether its encoder runs in the decoder's container.
                    type: boolean
                  holdsRequests:
                    description: Whether the gateway waits for it when it has no pod.
                    type: boolean
                  description:
                    required: &id005
                    - maxModelLen
                    type: object
                    description: What its decoder said of itself.
                    properties:
                      maxModelLen:
                        description: The most tokens in a prompt and its answer.
                        type: integer
                      mediaLimits:
                        additionalProperties:
                          type: integer
                        description: The most items of each kind in a request.
                        type: object
                      reasoningParser:
                        type: string
                        description: How reasoning is marked.
                      toolCallParser:
                        type: string
                        description: How tool calls are written.
                      dtype:
                        description: The decoder's precision.
                        type: string
                      systemFingerprint:
                        description: As in the replies.
                        type: string
                  judgedBy:
                    type: string
                    description: A digest of a candidate's rollout settings and approval.
                  findings:
                    description: Why it was held or rolled back.
                    items:
                      required: &id006
                      - check
                      - problem
                      type: object
                      properties:
                        check:
                          description: The check that failed.
                          type: string
                        problem:
                          description: How it failed.
                          type: string
                        promptDifference:
                          type: string
                          description: 'Where the prompts differ: [-before-]{+after+}.'
                        answerBefore:
                          type: string
                          description: The active or recorded answer.
                        answerAfter:
                          type: string
                          description: The new answer.
                    type: array
              candidate:
                required: *id004
                type: object
                description: The revision that is to replace it.
                properties:
                  name:
                    description: The value of its chiasm.dev/revision label.
                    type: string
                  number:
                    description: Counts from 1.
                    type: integer
                  phase:
                    description: Queued, Recording, Starting, Checking, Held, RolledBack, Active or Draining.
                    type: string
                  since:
                    description: When it entered that phase. Checking counts from Starting.
                    format: date-time
                    type: string
                  specDigest:
                    description: Of the images, and of the parts of the spec that decide its pods.
                    type: string
                  source:
                    description: The model's source.
                    type: string
                  ref:
                    type: string
                    description: The branch, tag or commit that was asked for.
                  commit:
                    type: string
                    description: The commit that it is pinned to.
                  image:
                    description: The decoder's image.
                    type: string
                  servedNames:
                    description: The names that it answers to.
                    items:
                      type: string
                    minItems: 1
                    type: array
                  takesMedia:
                    type: boolean
                    description: Whether it needs an encoder, once that is known.
                  colocated:
                    description: Whether its encoder runs in the decoder's container.
                    type: boolean
                  holdsRequests:
                    description: Whether the gateway waits for it when it has no pod.
                    type: boolean
                  description:
                    required: *id005
                    type: object
                    description: What its decoder said of itself.
                    properties:
                      maxModelLen:
                        description: The most tokens in a prompt and its answer.
                        type: integer
                      mediaLimits:
                        additionalProperties:
                          type: integer
                        description: The most items of each kind in a request.
                        type: object
                      reasoningParser:
                        type: string
                        description: How reasoning is marked.
                      toolCallParser:
                        type: string
                        description: How tool calls are written.
                      dtype:
                        description: The decoder's precision.
                        type: string
                      systemFingerprint:
                        description: As in the replies.
                        type: string
                  judgedBy:
                    type: string
                    description: A digest of a candidate's rollout settings and approval.
                  findings:
                    description: Why it was held or rolled back.
                    items:
                      required: *id006
                      type: object
                      properties:
                        check:
                          description: The check that failed.
                          type: string
                        problem:
                          description: How it failed.
                          type: string
                        promptDifference:
                          type: string
                          description: 'Where the prompts differ: [-before-]{+after+}.'
                        answerBefore:
                          type: string
                          description: The active or recorded answer.
                        answerAfter:
                          type: string
                          description: The new answer.
                    type: array
              draining:
                description: Revisions that are finishing their requests.
                items:
                  required: *id004
                  type: object
                  properties:
                    name:
                      description: The value of its chiasm.dev/revision label.
                      type: string
                    number:
                      description: Counts from 1.
                      type: integer
                    phase:
                      description: Queued, Recording, Starting, Checking, Held, RolledBack, Active or Draining.
                      type: string
                    since:
                      description: When it entered that phase. Checking counts from Starting.
                      format: date-time
                      type: string
                    specDigest:
                      description: Of the images, and of the parts of the spec that decide its pods.
                      type: string
                    source:
                      description: The model's source.
                      type: string
                    ref:
                      type: string
                      description: The branch, tag or commit that was asked for.
                    commit:
                      type: string
                      description: The commit that it is pinned to.
                    image:
                      description: The decoder's image.
                      type: string
                    servedNames:
                      description: The names that it answers to.
                      items:
                        type: string
                      minItems: 1
                      type: array
                    takesMedia:
                      type: boolean
                      description: Whether it needs an encoder, once that is known.
                    colocated:
                      description: Whether its encoder runs in the decoder's container.
                      type: boolean
                    holdsRequests:
                      description: Whether the gateway waits for it when it has no pod.
                      type: boolean
                    description:
                      required: *id005
                      type: object
                      description: What its decoder said of itself.
                      properties:
                        maxModelLen:
                          description: The most tokens in a prompt and its answer.
                          type: integer
                        mediaLimits:
                          additionalProperties:
                            type: integer
                          description: The most items of each kind in a request.
                          type: object
                        reasoningParser:
                          type: string
                          description: How reasoning is marked.
                        toolCallParser:
                          type: string
                          description: How tool calls are written.
                        dtype:
                          description: The decoder's precision.
                          type: string
                        systemFingerprint:
                          description: As in the replies.
                          type: string
                    judgedBy:
                      type: string
                      description: A digest of a candidate's rollout settings and approval.
                    findings:
                      description: Why it was held or rolled back.
                      items:
                        required: *id006
                        type: object
                        properties:
                          check:
                            description: The check that failed.
                            type: string
                          problem:
                            description: How it failed.
                            type: string
                          promptDifference:
                            type: string
                            description: 'Where the prompts differ: [-before-]{+after+}.'
                          answerBefore:
                            type: string
                            description: The active or recorded answer.
                          answerAfter:
                            type: string
                            description: The new answer.
                      type: array
                type: array
              revisionCount:
                description: How many revisions there have been.
                type: integer
              rolling:
                description: Whether it counts against the operator's limit on rollouts.
                type: boolean
              decoder:
                type: object
                description: The decoders.
                properties:
                  desired:
                    description: How many the active revision should have.
                    type: integer
                  replicas:
                    description: How many it has.
                    type: integer
                  ready:
                    description: How many of those are ready.
                    type: integer
                  requested:
                    type: integer
                    description: The spec's replicas when last read.
                  deployment:
                    type: string
                    description: The active revision's Deployment.
                  selector:
                    type: string
                    description: Selects its pods.
                  address:
                    type: string
                    description: The gRPC Service, which follows the active revision.
              encoder:
                type: object
                description: The encoders.
                properties:
                  desired:
                    description: How many the active revision should have.
                    type: integer
                  replicas:
                    description: How many it has.
                    type: integer
                  ready:
                    description: How many of those are ready.
                    type: integer
                  requested:
                    type: integer
                    description: The spec's replicas when last read.
                  deployment:
                    type: string
                    description: The active revision's Deployment.
                  selector:
                    type: string
                    description: Selects its pods.
                  address:
                    type: string
                    description: The gRPC Service, which follows the active revision.
