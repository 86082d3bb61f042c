# Two models behind one address, on simulated workers. `tailcut up -f` runs this file too.
apiVersion: serving.tailcut.dev/v1alpha1
kind: InferenceEndpoint
metadata: {name: models}
spec:
  selector: {matchLabels: {team: search}}
  gpuBudget: 8
---
apiVersion: serving.tailcut.dev/v1alpha1
kind: InferenceService
metadata: {name: chat, labels: {team: search}}
spec:
  model: simulated-chat
  servedNames: [chat]
  engine: {type: sim}
  scaling: {priority: -1}
  pools: [{name: all, minReplicas: 1, maxReplicas: 8}]
---
apiVersion: serving.tailcut.dev/v1alpha1
kind: InferenceService
metadata: {name: code, labels: {team: search}}
spec:
  model: simulated-code
  servedNames: [code]
  engine: {type: sim}
  adapters: [{name: sql, source: team/sql-lora}]
  pools: [{name: all, minReplicas: 0, maxReplicas: 8}]
