driver: {enabled: false}
gds: {enabled: true, version: "2.20"}
validator: {cuda: {env: [{name: WITH_WORKLOAD, value: "false"}]}}
hostPaths: {kubeletRootDir: /data/kubelet}
daemonsets:
  labels: {example.com/cost-centre: "4711", app: gpu}
  rollingUpdate: {maxUnavailable: "2"}
devicePlugin:
  config:
    create: true
    name: plugin-configs
    default: any
    data:
      any: |-
        version: v1
        sharing:
          mps:
            resources: [{name: nvidia.com/gpu, replicas: 4}]
migManager:
  env: [{name: WITH_REBOOT, value: "true"}]
  config:
    create: true
    name: layouts
    data:
      config.yaml: |-
        version: v1
        mig-configs:
          halves: [{devices: all, mig-enabled: true, mig-devices: {3g.20gb: 2}}]
dcgmExporter:
  enablePodLabels: true
  config:
    create: true
    name: counters
    data: |-
      DCGM_FI_DEV_GPU_TEMP, gauge, Heat.
      DCGM_FI_DEV_NVSWITCH_TEMPERATURE_CURRENT, gauge, A switch's heat.
  serviceMonitor:
    enabled: true
    interval: 1m
    honorLabels: true
    additionalLabels: {release: monitoring}
    relabelings: [{action: hashmod, sourceLabels: [instance], modulus: 4, targetLabel: shard}]
