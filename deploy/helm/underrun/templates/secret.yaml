{{- if not .Values.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "underrun.name" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "underrun.name" . }}
  labels: {{- include "underrun.labels" . | nindent 4 }}
data:
  {{- range list "control.token" "read.token" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) }}
  {{- end }}
{{- end }}
