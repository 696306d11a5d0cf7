{{- with .Values.metrics.alerts }}
{{- if .enabled }}
{{- $rules := list }}
{{- range $name, $rule := $.Files.Get "files/alerts.yaml" | replace "JOB" (include "agent.name" $) | fromYaml }}
  {{- $chosen := get $.Values.metrics.alerts.rules $name }}
  {{- if and $chosen $chosen.enabled }}
    {{- $rules = append $rules (merge $rule (dict "alert" $name "for" $chosen.for "labels" (dict "severity" $chosen.severity))) }}
  {{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "agent.metricsMetadata" (list $ "" .) | nindent 2 }}
spec:
  groups:
    - name: {{ include "agent.name" $ | quote }}
      rules:
        {{- toYaml $rules | nindent 8 }}
{{- end }}
{{- end }}
