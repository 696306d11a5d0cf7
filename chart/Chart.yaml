apiVersion: v2
name: gpu-node-agent
description: One pod per GPU node that finds the NVIDIA driver and serves GPUs, with no NVIDIA container runtime
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [gpu, nvidia, device-plugin, cdi]
