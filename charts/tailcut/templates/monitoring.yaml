{{- define "tailcut.monitoringMetadata" -}}
name: {{ .Release.Name }}-tailcut
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "tailcut.labels" . | nindent 2 }}
  {{- range $key, $value := .Values.monitoring.labels }}
  {{ $key | quote }}: {{ $value | quote }}
  {{- end }}
{{- end }}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "tailcut.monitoringMetadata" . | nindent 2 }}
spec:
  {{- with .Values.watchNamespace }}
  namespaceSelector: {matchNames: [{{ . | quote }}]}
  {{- else }}
  namespaceSelector: {any: true}
  {{- end }}
  selector:
    matchLabels: {app.kubernetes.io/managed-by: tailcut, app.kubernetes.io/component: router}
  # So that `job` is the name of the InferenceService.
  jobLabel: serving.tailcut.dev/service
  endpoints: [{port: admin, interval: 15s}]
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "tailcut.monitoringMetadata" . | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "tailcut.monitoringMetadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  tailcut.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
