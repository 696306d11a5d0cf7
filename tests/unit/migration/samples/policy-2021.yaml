apiVersion: nvidia.com/v1
kind: ClusterPolicy
metadata: {name: gpus}
spec:
  operator: {defaultRuntime: containerd}
  mig: {strategy: single}
  driver: {version: "460.91.03"}
  toolkit: {version: 1.5.0-ubi8}
  devicePlugin:
    version: v0.9.0
    args:
      - --mig-strategy=mixed
      - --fail-on-init-error
      - -device-id-strategy
      - index
      - --device-list-strategy=envvar
    env:
      - {name: DP_DISABLE_HEALTHCHECKS, value: "48"}
      - {name: PASS_DEVICE_SPECS, value: "true"}
      - {name: NVIDIA_VISIBLE_DEVICES, value: all}
      - {name: HTTPS_PROXY, value: "http://user:hunter2@proxy.example"}
    nodeSelector: {nvidia.com/gpu.deploy.device-plugin: "true", site: north}
    tolerations: [{key: nvidia.com/gpu, operator: Exists}]
    securityContext: {privileged: true}
  gfd:
    discoveryIntervalSeconds: 60
    tolerations: [{key: nvidia.com/gpu, operator: Exists}, {key: lab, operator: Exists}]
  dcgmExporter:
    args: [-f, /etc/dcgm-exporter/default-counters.csv, -c, "5000"]
