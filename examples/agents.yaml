# Coding agents: long contexts, and a cache in host memory for the sessions that the GPUs have no room for.
# Not run on a GPU. vLLM's parser and the API server accept it.
apiVersion: serving.tailcut.dev/v1alpha1
kind: InferenceService
metadata: {name: agents}
spec:
  model: Qwen/Qwen3-Coder-30B-A3B-Instruct-FP8
  engine:
    contextLength: 131072
    hostCache: 150Gi
    args: [--enable-auto-tool-choice, --tool-call-parser, qwen3_coder]
  pod:
    resources: {requests: {cpu: 8, memory: 48Gi}, limits: {cpu: 16, memory: 48Gi}}
  objective: {queueWaitP95: 2s}
  pools:
    - {name: all, minReplicas: 2, maxReplicas: 8}
