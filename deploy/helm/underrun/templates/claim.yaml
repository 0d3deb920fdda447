{{- if .Values.daemon.dra }}
# With admin access the daemon sees every GPU of its node, and takes none from other pods.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: {{ include "underrun.name" . }}
  labels: {{- include "underrun.labels" . | nindent 4 }}
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly: {deviceClassName: gpu.nvidia.com, allocationMode: All, adminAccess: true}
{{- end }}
