# A patch of daemonset.yaml for nodes with NVIDIA GPUs. Name it in kustomization.yaml.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hrrd
  namespace: hrrd
spec:
  template:
    spec:
      # This runtime reads NVIDIA_VISIBLE_DEVICES, and adds NVML and every GPU without taking one from the scheduler.
      runtimeClassName: nvidia
      nodeSelector:
        # The GPU Operator changes this label during a MIG change or a driver upgrade, so that hrrd lets go.
        # From 26.7 on, nvidia.com/gpu.deploy.client is meant for that. Without the operator, remove the selector.
        nvidia.com/gpu.deploy.dcgm-exporter: "true"
