# A patch of daemonset.yaml for CRI-O and OpenShift, whose default seccomp profile may block perf_event_open.
# Name it in kustomization.yaml, and put containers/seccomp.json on each node as /var/lib/kubelet/seccomp/hrrd.json.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hrrd
  namespace: hrrd
spec:
  template:
    spec:
      containers:
        # Not for the whole pod: the profile has no chown, which the init container needs.
        - name: hrrd
          securityContext:
            seccompProfile: {type: Localhost, localhostProfile: hrrd.json}
