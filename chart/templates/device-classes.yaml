{{- $wanted := toString .Values.dra.deviceClasses -}}
{{- if or (eq $wanted "true") (and (eq $wanted "auto") (include "agent.dra" .)) -}}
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
{{- if and .Values.dra.extendedResource (ne $version "resource.k8s.io/v1") -}}
  {{- fail "dra.extendedResource needs Kubernetes 1.34 or later" -}}
{{- end -}}
{{- range $type := list "gpu" "mig" }}
---
apiVersion: {{ $version }}
kind: DeviceClass
metadata:
  name: {{ $type }}.nvidia.com
  labels:
    {{- include "agent.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == '{{ $type }}'
  {{- if and $.Values.dra.extendedResource (eq $type "gpu") }}
  extendedResourceName: nvidia.com/gpu
  {{- end }}
{{- end }}
{{- else if .Values.dra.extendedResource }}
  {{- fail "dra.extendedResource is a field of the chart's DeviceClass: set settings.dra.enabled, and leave dra.deviceClasses on" }}
{{- end }}
