{{- define "tailcut.name" -}}
{{ .Release.Name }}-operator
{{- end }}

{{- define "tailcut.image" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
{{ .Values.image.repository }}:{{ kindIs "string" $tag | ternary $tag (int64 $tag) }}
{{- end }}

{{- define "tailcut.selector" -}}
app.kubernetes.io/name: tailcut
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "tailcut.labels" -}}
{{ include "tailcut.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "tailcut.account" -}}
{{ (.Values.serviceAccount).name | default (include "tailcut.name" .) }}
{{- end }}
