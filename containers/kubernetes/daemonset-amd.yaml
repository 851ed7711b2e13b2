# A patch of daemonset.yaml for nodes with AMD GPUs. Name it in kustomization.yaml.
# Without it, hrrd still has every device-wide figure and each process's memory. It adds ROCm's copy time, and tells
# which partition a process uses. amdkfd shows those only to a cgroup that may open the GPU's render node, and the
# only way to that without taking a GPU from the scheduler is a privileged container.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hrrd
  namespace: hrrd
spec:
  template:
    spec:
      containers:
        - name: hrrd
          securityContext: {privileged: true, allowPrivilegeEscalation: true}
