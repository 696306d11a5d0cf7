{{- with .Values.config }}
{{- if .map }}
{{- if and .default (not (hasKey .map .default)) }}
{{- fail (printf "config.default is %s, but config.map has only: %s" .default (keys .map | sortAlpha | join ", ")) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "agent.metadata" $ | nindent 2 }}
data:
  {{- range $name, $config := .map }}
  {{ $name | quote }}: {{ ternary $config (toYaml $config) (kindIs "string" $config) | toJson }}
  {{- end }}
{{- end }}
{{- end }}
