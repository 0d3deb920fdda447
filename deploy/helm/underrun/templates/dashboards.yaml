{{- if .Values.dashboards.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "underrun.name" . }}-dashboards
  labels: {{ merge (include "underrun.labels" . | fromYaml) .Values.dashboards.labels | toJson }}
data:
  {{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
  # The sidecar puts everybody's files in one directory.
  underrun-{{ base $path }}: {{ $.Files.Get $path | quote }}
  {{- end }}
{{- end }}
