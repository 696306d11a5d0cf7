# values.yaml gives each its `for` and severity. JOB stands for the job that the chart's monitor sets.
GpuWithdrawn:
  expr: max by (node, device, code) (gpu_agent_findings{severity="error", withholds="true", device!=""})
  annotations:
    summary: "{{ $labels.device }} on {{ $labels.node }} is withdrawn: {{ $labels.code }}."
    description: >-
      No new pod gets it, and a pod that holds it may have failed. `gpu-agent status` in that node's agent pod
      gives the remedy: most often, drain the GPU and reset it with `nvidia-smi -r`, or reboot. It then comes
      back by itself.
GpuNodeNotServing:
  expr: max by (node, reason) (gpu_agent_ready) == 0
  annotations:
    summary: "{{ $labels.node }} offers none of its GPUs: {{ $labels.reason }}."
    description: >-
      Run `gpu-agent doctor` in that node's agent pod, and do as its Fix line says. Most often the driver is
      missing, or an upgrade of it awaits a reboot. The agent needs no restart.
GpuAgentDown:
  expr: max by (node) (up{job="JOB"}) == 0
  annotations:
    summary: "The agent on {{ $labels.node }} does not answer."
    description: >-
      While it is down, the node takes no new GPU pods and its GPUs' health goes unwatched. Check that the
      node is up, then read the events and the log of its agent pod.
GpuAgentError:
  expr: max by (node, code) (gpu_agent_findings{severity="error", withholds="false"})
  annotations:
    summary: "The agent on {{ $labels.node }} reports {{ $labels.code }}."
    description: >-
      Part of its work is not being done, as after a bad config or a missing permission. Run
      `gpu-agent status` in that node's agent pod, and do as its Fix line says.
