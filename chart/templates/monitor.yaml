{{- with .Values.metrics.monitor }}
{{- if .enabled }}
{{- if eq (toString (dig "metrics" "enabled" true $.Values.settings)) "false" }}
{{- fail "metrics.monitor.enabled has nothing to scrape while settings.metrics.enabled is false" }}
{{- end }}
{{- $ofPods := eq .kind "PodMonitor" }}
apiVersion: monitoring.coreos.com/v1
kind: {{ .kind }}
metadata:
  {{- include "agent.metricsMetadata" (list $ "" .) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "agent.selector" $ | nindent 6 }}
  {{ ternary "podMetricsEndpoints" "endpoints" $ofPods }}:
    - port: {{ ternary "http" "gpu-metrics" $ofPods }}
      interval: {{ .interval }}
      honorLabels: true
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        - {action: replace, replacement: {{ include "agent.name" $ | quote }}, targetLabel: job}
        # Or a free GPU would seem to belong to the agent's own pod.
        - {action: labeldrop, regex: pod|namespace|container}
        {{- with .relabelings }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- if or .exportedLabels .metricRelabelings }}
      metricRelabelings:
        {{- if .exportedLabels }}
        - {action: labelmap, regex: (pod|namespace|container), replacement: "exported_$1"}
        {{- end }}
        {{- with .metricRelabelings }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- end }}
{{- end }}
{{- end }}
