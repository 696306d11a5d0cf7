{{/* Takes a list: the root, a suffix for the name, and the values that hold more labels and annotations. */}}
{{- define "agent.metricsMetadata" -}}
{{- $root := first . -}}
{{- $own := last . -}}
name: {{ include "agent.name" $root }}{{ index . 1 }}
namespace: {{ $own.namespace | default $root.Release.Namespace | quote }}
labels:
  {{- merge (include "agent.labels" $root | fromYaml) ($own.labels | default dict) | toYaml | nindent 2 }}
{{- with $own.annotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{/* The name of the ConfigMap that holds the counters file, if there is one. */}}
{{- define "agent.countersMap" -}}
{{- with .Values.metrics.counters -}}
{{- if and .csv .configMap -}}
{{- fail "metrics.counters.csv and metrics.counters.configMap exclude each other: give the text, or name a ConfigMap of your own" -}}
{{- end -}}
{{- ternary (printf "%s-counters" (include "agent.name" $)) .configMap (not (empty .csv)) -}}
{{- end -}}
{{- end -}}
