# A shared inference pool, with two configs.
migStrategy: mixed
failOnInitError: true
deviceListStrategy: volume-mounts
deviceIDStrategy: index
compatWithCPUManager: true
nvidiaDriverRoot: /opt/driver
gdsEnabled: true
runtimeClassName: nvidia
config:
  default: whole
  fallbackStrategies: [named, empty]
  map:
    whole: |
      # Nothing is shared.
      version: v1
    sliced: |
      version: v1
      flags:
        failOnInitError: true
        plugin: {deviceListStrategy: envvar}
      sharing:
        timeSlicing:
          resources:
            - {name: nvidia.com/gpu, replicas: 3, rename: third, devices: [0]}
image: {repository: mirror.example/device-plugin, tag: v0.17.0}
imagePullSecrets: [{name: mirror}]
resources: {limits: {memory: 40Mi}}
nodeSelector: {pool: inference, spot: "true", tier: "1e3"}
affinity:
  nodeAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 20
        preference: {matchExpressions: [{key: rack, operator: In, values: ["7", "n"]}]}
tolerations:
  - {key: inference, operator: Equal, value: "yes", effect: NoExecute, tolerationSeconds: 60}
podAnnotations: {example.com/team: serving}
priorityClassName: gpu-infra
updateStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 25%}}
gfd: {enabled: true, noTimestamp: true, sleepInterval: 30s}
nfd: {master: {replicaCount: 2}}
