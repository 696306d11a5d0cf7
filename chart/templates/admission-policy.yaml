{{- if include "agent.admissionPolicy" . }}
{{- $keys := concat (list
      "gpu-node-agent/.+"
      "cloud[.]google[.]com/fault-behavior"
      "GPUReady|GPUHealthy|GPUDegraded|GPUValidated|AcceleratedHardwareReady"
      "nvidia[.]com/(cuda[.].+|vgpu[.].+|mig-.+|gfd[.]timestamp|mps[.]capable|mig[.](capable|strategy|config[.]state))"
      "nvidia[.]com/gpu[.](present|product|count|memory|replicas|sharing-strategy|family|machine|mode|clique)"
      "nvidia[.]com/gpu[.](multiprocessors|power[.]limit[.](min|max)|(compute|slices|engines)[.].+)"
      "nvidia[.]com/gpu-driver-upgrade-state"
      "resource[.]nvidia[.]com/computeDomain"
    ) .Values.admissionPolicy.extraKeys }}
{{- /* The API server compiles a literal pattern once, and one in a variable for each key of each write. */}}
{{- $ours := printf "^(%s)$" (join "|" $keys) | toJson }}
{{- $drivers := compact (list "gpu.nvidia.com" (ternary "compute-domain.nvidia.com" "" (not (empty (include "agent.computeDomains" .))))) }}
{{- $startupTaint := dig "readiness" "startupTaint" "" .Values.settings | default "" }}
# One stolen agent token must be worth no more than the node that it was taken from.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "agent.clusterMetadata" . | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes, nodes/status]
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [events]
      - apiGroups: [nfd.k8s-sigs.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [nodefeatures]
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [resourceslices]
  matchConditions:
    - name: from-the-agent
      expression: >-
        request.userInfo.username ==
        'system:serviceaccount:{{ .Release.Namespace }}:{{ include "agent.serviceAccount" . }}'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: kind
      expression: request.resource.resource
    - name: now
      expression: dyn(object)
    - name: before
      expression: dyn(oldObject)
    {{- /* For each part of a Node that the agent has keys in: as it will be, and as it was. */}}
    {{- range $name, $path := dict "labels" "metadata.?labels" "annotations" "metadata.?annotations" }}
    - name: {{ $name }}
      expression: "[variables.now, variables.before].map(n, n == null ? {} : n.{{ $path }}.orValue({}))"
    {{- end }}
    - name: slicePrefix
      expression: variables.node + '-' + variables.now.spec.driver + '-'
    - name: conditions
      expression: >-
        [variables.now, variables.before].map(n,
          n.?status.?conditions.orValue([]).filter(c, !c.type.matches({{ $ours }})))
    - name: taints
      expression: >-
        [variables.now, variables.before].map(n,
          n.?spec.?taints.orValue([]).filter(t, !t.key.matches({{ $ours }})))
  validations:
    - expression: variables.kind != 'nodes' || request.name == variables.node
      message: gpu-node-agent may change only the Node that its pod runs on
    {{- range list "labels" "annotations" }}
    - expression: >-
        variables.kind != 'nodes' || variables.{{ . }}.all(side, side.all(key,
          variables.{{ . }}[0][?key] == variables.{{ . }}[1][?key] || key.matches({{ $ours }})
          {{- if eq . "labels" }} ||
          (key.startsWith('nvidia.com/gpu.deploy.') &&
            variables.labels.all(each, each[?key].orValue('') in ['true', 'paused-for-mig-change']))
          {{- end }}))
      message: gpu-node-agent may change only its own {{ . }}
      {{- /* A cluster's own mutation counts as the agent's change, and only its key gives that away. */}}
      messageExpression: >-
        'gpu-node-agent may change only its own {{ . }}, not ' + variables.{{ . }}.map(side, side.filter(key,
          !key.matches({{ $ours }}) && variables.{{ . }}[0][?key] != variables.{{ . }}[1][?key])
        ).filter(keys, size(keys) > 0)[0][0]
    {{- end }}
    - expression: >-
        variables.kind != 'nodes' || (size(variables.conditions[0]) == size(variables.conditions[1]) &&
          variables.conditions[0].all(c, c in variables.conditions[1]) &&
          variables.conditions[1].all(c, c in variables.conditions[0]))
      message: gpu-node-agent may change only its own conditions
    - expression: >-
        variables.kind != 'nodes' || (variables.taints[0].all(t, t in variables.taints[1]) &&
          variables.taints[1].all(t, t in variables.taints[0] || t.key == '{{ $startupTaint }}'))
      message: gpu-node-agent may change only its own taints, and lift the start-up taint
    {{- range $part, $checked := dict "metadata" (list "labels" "annotations" "managedFields") "spec" (list "taints") "status" (list "conditions") }}
    - expression: >-
        variables.kind != 'nodes' || [variables.now.{{ $part }}, variables.before.{{ $part }}].all(side, side.all(key,
          key in {{ toJson $checked }} || variables.now.{{ $part }}[?key] == variables.before.{{ $part }}[?key]))
      message: gpu-node-agent may not change the rest of a Node's {{ $part }}
    {{- end }}
    - expression: >-
        variables.kind != 'events' || [variables.now, variables.before].all(e, e == null ||
          (e.?source.?host.orValue('?') == variables.node && e.?source.?component.orValue('') == 'gpu-node-agent' &&
            (e.involvedObject.kind == 'Pod' ||
              (e.involvedObject.kind == 'Node' && e.involvedObject.name == variables.node))))
      message: gpu-node-agent may write Events only as itself, and about no other Node
    - expression: >-
        variables.kind != 'nodefeatures' || (request.name == 'nvidia-features-for-' + variables.node &&
          variables.labels[0][?'nfd.node.kubernetes.io/node-name'].orValue('?') == variables.node &&
          variables.now.spec.?labels.orValue({}).all(key, key.matches({{ $ours }})))
      message: gpu-node-agent may write only its own labels, in its own Node's NodeFeature
    {{- /* A slice in another node's pool could hide that node's devices from the scheduler. */}}
    - expression: >-
        variables.kind != 'resourceslices' || [variables.now, variables.before].all(s, s == null ||
          (s.spec.driver in {{ toJson $drivers }} && s.spec.?nodeName.orValue('?') == variables.node &&
            s.spec.pool.name == variables.node))
      message: gpu-node-agent may write only the ResourceSlices of {{ join " and " $drivers }}, in its own Node's pool
    {{- /* Nor may it take a name that another node needs. A very long Node name is cut short in its slices'. */}}
    - expression: >-
        variables.kind != 'resourceslices' || request.operation != 'CREATE' || (size(variables.node) > 200
          ? variables.now.metadata.name.startsWith(variables.node.substring(0, 190))
          : variables.now.metadata.name.startsWith(variables.slicePrefix) &&
            !variables.now.metadata.name.substring(size(variables.slicePrefix)).contains('.'))
      message: gpu-node-agent may create only ResourceSlices that are named after its own Node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "agent.clusterMetadata" . | nindent 2 }}
spec:
  policyName: {{ include "agent.clusterName" . }}
  validationActions: [Deny]
{{- end }}
