{{- /* Outside kube-system, GKE admits a pod of a system priority class only if a quota covers that class. */ -}}
{{- if and (contains "-gke" .Capabilities.KubeVersion.Version) (hasPrefix "system-" .Values.priorityClassName) }}
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "agent.metadata" . | nindent 2 }}
spec:
  hard:
    pods: 1M
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [{{ .Values.priorityClassName }}]
{{- end }}
