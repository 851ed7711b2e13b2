# A patch of sidecar.yaml for a workload with an AMD GPU. docs/kubernetes.md says how to apply it.
# hrrd itself needs no device: it reads sysfs, and tells the workload's GPU by the memory in its fdinfo.
apiVersion: batch/v1
kind: Job
metadata:
  name: hrrd-example
spec:
  template:
    spec:
      containers:
        - name: workload
          resources: {limits: {amd.com/gpu: 1}}
