# SGLang as a custom engine. Not run; the API server accepts it. Pin the image to a version that you have tried.
apiVersion: serving.tailcut.dev/v1alpha1
kind: InferenceService
metadata: {name: sglang}
spec:
  model: Qwen/Qwen3-8B
  engine:
    type: custom
    image: lmsysorg/sglang:latest
    slots: 64
    command: [python3, -m, sglang.launch_server, --model-path, "{model}", --host, "{host}", --port, "{port}",
              --max-running-requests, "{slots}", --tp, "{gpus}", --enable-metrics, --enable-priority-scheduling]
  pod:
    runAsUser: 1000  # the image would run as root
    resources: {requests: {cpu: 4, memory: 32Gi}, limits: {cpu: 8, memory: 32Gi}}
