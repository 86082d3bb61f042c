{{- /* A template, because Helm never upgrades a chart's crds/ folder. Its annotation keeps it on uninstall. */}}
{{- if .Values.crd.install }}
{{ .Files.Get "files/crd.yaml" }}
{{- end }}
{{- if and .Values.crd.install .Values.crd.userRoles }}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
# Kubernetes gathers view into edit, and edit into admin.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tailcut-{{ $role }}
  labels: {{- include "tailcut.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [serving.tailcut.dev]
    resources: [inferenceservices, inferenceendpoints]
    verbs: [{{ $verbs }}]
{{- end }}
{{- end }}
