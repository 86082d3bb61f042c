# Simulated workers: the timing of an 8B model on an H100, with no GPU and no model.
# Run it with `kubectl apply -f examples/sim.yaml`, or with `tailcut up -f examples/sim.yaml`.
apiVersion: serving.tailcut.dev/v1alpha1
kind: InferenceService
metadata: {name: sim}
spec:
  model: simulated
  engine: {type: sim, slots: 8}
  objective: {queueWaitP95: 250ms}
  scaling: {scaleDownAfter: 20s}  # quick, to watch; keep the default of 5m for GPUs
  pools:
    - {name: short, upToTokens: 64, minReplicas: 1, maxReplicas: 3}
    - {name: medium, upToTokens: 512, minReplicas: 1, maxReplicas: 3}
    - {name: long, minReplicas: 1, maxReplicas: 3}
