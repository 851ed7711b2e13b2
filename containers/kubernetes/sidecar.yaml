# A Job with hrrd beside it, holding only CAP_PERFMON. The marked parts go into any pod template.
# Native sidecars need Kubernetes 1.29 or newer. docs/kubernetes.md says what the node and the namespace must allow.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: hrrd-archives
spec:
  accessModes: [ReadWriteOnce] # pods on several nodes need ReadWriteMany
  resources:
    requests:
      storage: 10Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: hrrd-example
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: workload
          image: docker.io/library/python:3.13-slim
          command: [python3, -c, "import time\nwhile time.process_time() < 20: sum(range(10**6))"]

      # hrrd needs everything from here on.
      shareProcessNamespace: true
      # The sidecar is stopped last, in what the workload leaves of this time.
      terminationGracePeriodSeconds: 60
      securityContext:
        # hrrd may read a process's files only if it has the same user and group, and every capability of that process.
        runAsUser: 1000
        runAsGroup: 1000
        runAsNonRoot: true
        fsGroup: 1000
        # Otherwise each new pod would open all earlier archives to the group.
        fsGroupChangePolicy: OnRootMismatch
      initContainers:
        # It has no probes, and hrrd-sidecar outlives a failure of hrrd, so the pod never waits for it.
        - name: hrrd
          image: hrrd
          imagePullPolicy: IfNotPresent
          restartPolicy: Always
          command: [hrrd-sidecar]
          args: [serve, --listen, "0.0.0.0:9713", --max-size, 1GiB]
          env:
            - name: HRRD_HOST_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
          ports:
            - {name: hrrd-metrics, containerPort: 9713}
          # For the Guaranteed class, and so for pinned CPUs, add a CPU limit and make the requests equal the limits.
          resources:
            requests: {cpu: 200m, memory: 256Mi} # its max_cpu: on a full node it gets no more than it asks for
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [PERFMON]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            # Pids repeat from pod to pod, so each has a folder of its own.
            - {name: hrrd-archives, mountPath: /var/lib/hrrd, subPathExpr: $(POD_NAME)}
      volumes:
        - name: hrrd-archives
          persistentVolumeClaim: {claimName: hrrd-archives}
