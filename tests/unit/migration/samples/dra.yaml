nvidiaDriverRoot: /run/nvidia/driver
gpuResourcesEnabledOverride: true
resources:
  gpus: {enabled: true}
  computeDomains: {enabled: true}
featureGates: {DynamicMIG: true, MPSSupport: true, PassthroughSupport: true}
logVerbosity: "6"
webhook: {enabled: true, replicas: 2}
controller: {replicas: 2}
kubeletPlugin:
  kubeletPluginsDirectoryPath: /var/lib/k0s/kubelet/plugins
  kubeletRegistrarDirectoryPath: /var/lib/k0s/kubelet/plugins_registry
  nodeSelector: {pool: training}
  containers:
    gpus:
      env: [{name: ADDITIONAL_XIDS_TO_IGNORE, value: "94,95"}]
