apiVersion: v1
kind: List
metadata: {resourceVersion: ""}
items:
  - apiVersion: nvidia.com/v1
    kind: ClusterPolicy
    metadata: {name: cluster-policy, generation: 4}
    spec:
      cdi: {enabled: true}
      mig: {strategy: mixed}
      driver: {enabled: true}
      dcgm: {enabled: false}
      daemonsets:
        priorityClassName: system-node-critical
        tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      devicePlugin:
        enabled: true
        config: {name: sharing, default: by-three}
        env:
          - {name: DEVICE_LIST_STRATEGY, value: envvar}
          - {name: FAIL_ON_INIT_ERROR, value: "true"}
      gfd: {enabled: true}
      migManager:
        enabled: true
        config: {name: default-mig-parted-config, default: all-disabled}
      dcgmExporter:
        enabled: true
        config: {name: fields}
    status: {state: ready}
  - apiVersion: v1
    kind: ConfigMap
    metadata: {name: sharing, namespace: gpu-operator}
    data:
      by-three: |
        version: v1
        flags: {plugin: {deviceListStrategy: envvar}}
        sharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 3}]}}
      by_three: "version: v1\n"
  - apiVersion: v1
    kind: ConfigMap
    metadata: {name: fields, namespace: gpu-operator}
    data:
      dcgm-metrics.csv: "DCGM_FI_DEV_GPU_TEMP, gauge, Heat.\n"
  - apiVersion: v1
    kind: ConfigMap
    metadata: {name: kube-root-ca.crt, namespace: gpu-operator}
    data: {ca.crt: none}
