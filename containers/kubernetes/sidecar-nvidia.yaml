# A patch of sidecar.yaml for a workload with an NVIDIA GPU. docs/kubernetes.md says how to apply it.
apiVersion: batch/v1
kind: Job
metadata:
  name: hrrd-example
spec:
  template:
    spec:
      runtimeClassName: nvidia
      containers:
        - name: workload
          resources: {limits: {nvidia.com/gpu: 1}}
      initContainers:
        - name: hrrd
          env:
            # A GPU that hrrd asked the scheduler for would be another than the workload's. So it sees all of the node's,
            # and NVML tells it which of them the pod's processes use.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
