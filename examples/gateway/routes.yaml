# The service `chat` behind a Gateway named `public`. A gateway's usual timeout would cut long answers.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: chat}
spec:
  parentRefs: [{name: public}]
  hostnames: [chat.example.com]
  rules:
    - backendRefs: [{name: chat, port: 8000}]
      timeouts: {request: 0s}  # none: the router ends every request itself
---
# A GRPCRoute has no timeouts: clients set a deadline. No stream is silent for over 15 s.
apiVersion: gateway.networking.k8s.io/v1
kind: GRPCRoute
metadata: {name: chat}
spec:
  parentRefs: [{name: public}]
  hostnames: [grpc.chat.example.com]
  rules:
    - matches: [{method: {service: tailcut.v1.Inference}}]
      backendRefs: [{name: chat, port: 50051}]
