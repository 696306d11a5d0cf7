{{- with .Values.mig.config }}
{{- if $.Values.mig.configMap }}
{{- fail "mig.config and mig.configMap exclude each other: give the file inline, or name a ConfigMap of your own" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- set (include "agent.metadata" $ | fromYaml) "name" (printf "%s-mig" (include "agent.name" $)) | toYaml | nindent 2 }}
data:
  config.yaml: {{ ternary . (toYaml .) (kindIs "string" .) | toJson }}
{{- end }}
