{{- with .Values.metrics.dashboard }}
{{- if .enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "agent.metricsMetadata" (list $ "-dashboard" .) | nindent 2 }}
data:
  gpu-node-agent.json: {{ $.Files.Get "files/dashboard.json" | toJson }}
{{- end }}
{{- end }}
