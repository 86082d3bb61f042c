# A trial on vLLM pods that already run. It adds a router, and changes none of them.
apiVersion: serving.tailcut.dev/v1alpha1
kind: InferenceService
metadata: {name: trial}
spec:
  model: Qwen/Qwen3-8B  # as the pods list it at /v1/models
  existingPods: {matchLabels: {app: vllm}, port: 8000}
  router:
    pod: {cpu: 500m}  # enough for about 10,000 streamed tokens a second
