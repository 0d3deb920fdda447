{{- define "underrun.name" -}}
{{ contains "underrun" .Release.Name | ternary .Release.Name (print .Release.Name "-underrun") | trunc 52 | trimSuffix "-" }}
{{- end }}

{{- define "underrun.labels" -}}
app.kubernetes.io/name: underrun
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "underrun.image" -}}
{{ required "Set image.repository to an image built from deploy/Dockerfile." .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "underrun.secret" -}}
{{ .Values.existingSecret | default (include "underrun.name" .) }}
{{- end }}

{{/* Helm can leave a label that was set to null in place, where it would match no node. */}}
{{- define "underrun.nodeSelector" -}}
{{- $labels := dict }}
{{- range $name, $value := .Values.daemon.nodeSelector }}
{{- if not (kindIs "invalid" $value) }}
{{- $_ := set $labels $name (toString $value) }}
{{- end }}
{{- end }}
{{- toJson $labels }}
{{- end }}

{{/* The volume for /etc/underrun. */}}
{{- define "underrun.settingsVolume" -}}
name: settings
projected:
  sources:
    - configMap: {name: {{ include "underrun.name" . }}}
    - secret: {name: {{ include "underrun.secret" . | quote }}}
{{- end }}

{{- define "underrun.probes" -}}
readinessProbe:
  httpGet: {path: /-/ready, port: http}
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: "/-/healthy?exclude=store", port: http}
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}
