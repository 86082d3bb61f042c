# The image of the operator, the routers and the sim engine. None is published: build it from the Dockerfile.
image:
  repository: tailcut
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# Names of Secrets for pulling images. Routers and workers use them too, so they must also exist in each
# namespace that has an InferenceService.
imagePullSecrets: []

# Default images of the engines. An InferenceService can name its own.
engineImages:
  # Default: the image above, with "-torch" after its tag.
  torch: ""
  # Default: the stock image of the vLLM version that this release was tried with.
  vllm: ""

# Watch only this namespace, with a Role instead of a ClusterRole. Empty watches all.
watchNamespace: ""

crd:
  # Turn off for a second release on one cluster, or to manage the CRD apart from the chart.
  install: true

# The operator's pod.
resources:
  requests: {cpu: 50m, memory: 192Mi}
  limits: {memory: 512Mi}
nodeSelector: {}
tolerations: []
affinity: {}
