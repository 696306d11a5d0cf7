{{- with .Values.metrics.counters }}
{{- if .csv }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "agent.metricsMetadata" (list $ "-counters" dict) | nindent 2 }}
data:
  {{ .key | quote }}: {{ .csv | toJson }}
{{- end }}
{{- end }}
