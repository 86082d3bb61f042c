{{- $image := include "tailcut.image" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "tailcut.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tailcut.labels" . | nindent 4 }}
spec:
  # One at a time, so that two never scale the same pool. Serving does not need the operator.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "tailcut.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "tailcut.labels" . | fromYaml) (.Values.podLabels | default dict) | toJson }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      serviceAccountName: {{ include "tailcut.account" . | quote }}
      automountServiceAccountToken: true
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ . | quote }}
      {{- end }}
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ . | quote }}
        {{- end }}
      {{- end }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      containers:
        - name: operator
          image: {{ $image | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - operator
            - {{ printf "--image=%s" $image | quote }}
            - {{ printf "--torch-image=%s" (.Values.engineImages.torch | default (printf "%s-torch" $image)) | quote }}
            - {{ printf "--vllm-image=%s" .Values.engineImages.vllm | quote }}
            - --pull-policy={{ .Values.image.pullPolicy }}
            {{- range .Values.imagePullSecrets }}
            - {{ printf "--pull-secret=%s" . | quote }}
            {{- end }}
            - --namespace={{ .Values.watchNamespace }}
            - {{ .Values.allow.customImages | ternary "--custom-images" "--no-custom-images" }}
            - {{ .Values.allow.podTemplates | ternary "--pod-templates" "--no-pod-templates" }}
            {{- if or .Values.openShift (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
            - --assigns-users
            {{- end }}
            - --health-port=8080
          env:
            - {name: TAILCUT_POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: health, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 15
            timeoutSeconds: 5
            failureThreshold: 4
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
