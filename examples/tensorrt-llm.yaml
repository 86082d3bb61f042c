# TensorRT-LLM as a custom engine. Not run; the API server accepts it. Pin the image to a version that you have tried.
apiVersion: serving.tailcut.dev/v1alpha1
kind: InferenceService
metadata: {name: tensorrt}
spec:
  model: Qwen/Qwen3-8B
  engine:
    type: custom
    image: nvcr.io/nvidia/tensorrt-llm/release:1.0.0
    slots: 64
    # Through bash, whose start-up file sets the image's LD_LIBRARY_PATH.
    command: [bash, -c, 'exec "$@"', bash, trtllm-serve, "{model}", --host, "{host}", --port, "{port}",
              --max_batch_size, "{slots}", --tp_size, "{gpus}"]
  pod:
    runAsUser: 1000  # the image would run as root
    resources: {requests: {cpu: 4, memory: 32Gi}, limits: {cpu: 8, memory: 32Gi}}
