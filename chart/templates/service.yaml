{{- with .Values.metrics }}
{{- if or .service.enabled (and .monitor.enabled (eq .monitor.kind "ServiceMonitor")) }}
apiVersion: v1
kind: Service
metadata:
  {{- include "agent.metricsMetadata" (list $ "" .service) | nindent 2 }}
spec:
  # Each agent has its own node's figures, so there is nothing to balance.
  clusterIP: None
  # An agent that is not Ready has the most to tell.
  publishNotReadyAddresses: true
  selector:
    {{- include "agent.selector" $ | nindent 4 }}
  ports:
    - name: gpu-metrics
      port: {{ dig "http" "port" 9400 $.Values.settings | default 9400 | int }}
      targetPort: http
{{- end }}
{{- end }}
