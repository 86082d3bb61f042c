{{- /* A template, because Helm never upgrades a chart's crds/ folder. Its annotation keeps it on uninstall. */}}
{{- if .Values.crd.install }}
{{ .Files.Get "files/crd.yaml" }}
{{- end }}
