# An open 8B model on vLLM, one GPU a replica, from one replica up to six. Not yet run on a GPU.
apiVersion: serving.tailcut.dev/v1alpha1
kind: InferenceService
metadata: {name: chat}
spec:
  model: Qwen/Qwen3-8B
  engine: {type: vllm, slots: 64, contextLength: 32768}
  objective: {preset: chat}
  scaling: {gpuBudget: 6}
  pod: {cpu: "4", memory: 32Gi}
