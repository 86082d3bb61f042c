apiVersion: v2
name: tailcut
description: An operator and router that cut the tail latency of LLM serving
type: application
version: 0.1.0
appVersion: 0.1.0
# Pods use the preStop sleep action.
kubeVersion: ">=1.30.0-0"
