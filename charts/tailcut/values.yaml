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
  # With the CRDs, let a namespace's admin, edit and view roles cover them. See docs/security.md.
  userRoles: true

# No pod names its user or group. It is detected, except by `helm template`.
openShift: false

# What an InferenceService may ask for. docs/security.md says what each allows.
allow:
  customImages: true
  podTemplates: true

monitoring:
  # These two need the Prometheus operator's CRDs.
  serviceMonitor: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # For all three, such as the label by which your Prometheus selects them.
  labels: {}

# The operator's pod.
resources:
  requests: {cpu: 50m, memory: 192Mi}
  limits: {cpu: "1", memory: 512Mi}
nodeSelector: {}
tolerations: []
affinity: {}
podLabels: {}
podAnnotations: {}
priorityClassName: ""
serviceAccount:
  create: true
  # Default: the release's name, and "-operator".
  name: ""
  annotations: {}
