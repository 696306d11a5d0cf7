{{- define "agent.name" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "agent.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (include "agent.name" .) -}}
{{- end -}}

{{- define "agent.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "agent.labels" -}}
{{ include "agent.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end -}}

{{/* The metadata of every namespaced object. */}}
{{- define "agent.metadata" -}}
name: {{ include "agent.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "agent.labels" . | nindent 2 }}
{{- end -}}

{{/* Two releases of one name, in two namespaces, must not share their cluster-wide objects. */}}
{{- define "agent.clusterName" -}}
{{- $name := include "agent.name" . -}}
{{- ternary $name (printf "%s.%s" $name .Release.Namespace) (eq $name .Release.Namespace) -}}
{{- end -}}

{{- define "agent.clusterMetadata" -}}
name: {{ include "agent.clusterName" . }}
labels:
  {{- include "agent.labels" . | nindent 2 }}
{{- end -}}

{{- define "agent.subject" -}}
- kind: ServiceAccount
  name: {{ include "agent.serviceAccount" . }}
  namespace: {{ .Release.Namespace | quote }}
{{- end -}}

{{/* The name of the ConfigMap that holds the configs, if there is one. */}}
{{- define "agent.configMap" -}}
{{- if and .Values.config.name .Values.config.map -}}
{{- fail "config.name and config.map exclude each other: name a ConfigMap of your own, or give the configs inline" -}}
{{- end -}}
{{- .Values.config.name | default (ternary (include "agent.name" .) "" (not (empty .Values.config.map))) -}}
{{- end -}}

{{- define "agent.image" -}}
{{- with .Values.image -}}
{{- if .digest -}}
{{ .repository }}@{{ .digest }}
{{- else -}}
{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* Not empty if DRA is on, on any node. */}}
{{- define "agent.dra" -}}
{{- if or .Values.rbac.dra (dig "dra" "enabled" false .Values.settings) -}}
true
{{- end -}}
{{- end -}}

{{/* The newest DRA API that the cluster serves. */}}
{{- define "agent.draApi" -}}
{{- /* `helm template` claims every API that Helm knows, so the cluster's release is checked too. */ -}}
{{- $version := "" -}}
{{- range $minor, $name := dict "32" "v1beta1" "33" "v1beta2" "34" "v1" -}}
  {{- $candidate := printf "resource.k8s.io/%s" $name -}}
  {{- if and ($.Capabilities.APIVersions.Has $candidate) (semverCompare (printf ">=1.%s.0-0" $minor) $.Capabilities.KubeVersion.Version) -}}
    {{- $version = $candidate -}}
  {{- end -}}
{{- end -}}
{{- if not $version -}}
  {{- fail "DRA needs the API group resource.k8s.io, which this cluster does not serve. Use Kubernetes 1.34, or on 1.32 and 1.33 turn on that group and the DynamicResourceAllocation gate" -}}
{{- end -}}
{{- $version -}}
{{- end -}}

{{/* Not empty if the agent needs OpenShift's privileged SCC. */}}
{{- define "agent.needsScc" -}}
{{- $wanted := toString .Values.openshift.scc -}}
{{- if or (eq $wanted "true") (and (eq $wanted "auto") (.Capabilities.APIVersions.Has "security.openshift.io/v1")) -}}
true
{{- end -}}
{{- end -}}

{{/*
Turns a tree of settings into env entries. Takes a list: the variables' prefix, and the tree.
All but strings go through toJson, since Helm would print a large number as 1e+06.
*/}}
{{- define "agent.settingsEnv" -}}
{{- $prefix := first . -}}
{{- range $key, $value := last . -}}
  {{- $name := printf "%s%s" $prefix (regexReplaceAll "[A-Z]" $key "_${0}" | upper) -}}
  {{- if kindIs "map" $value -}}
    {{- include "agent.settingsEnv" (list (printf "%s__" $name) $value) -}}
  {{- else if not (kindIs "invalid" $value) -}}
    {{- $words := list -}}
    {{- range ternary $value (list $value) (kindIs "slice" $value) -}}
      {{- $words = append $words (ternary . (toJson .) (kindIs "string" .)) -}}
    {{- end }}
- name: {{ $name }}
  value: {{ join "," $words | quote }}
  {{- end -}}
{{- end -}}
{{- end -}}
