# hrrd on every node, for all of its processes. It can read every file and all process memory on the node, and so can
# anyone who may exec into these pods. It does not use the Kubernetes API. docs/kubernetes.md has the details.
apiVersion: v1
kind: Namespace
metadata:
  name: hrrd
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: hrrd
  namespace: hrrd
data:
  hrrd.toml: |
    listen = "0.0.0.0:9713"
    max_size = "10GiB"
    # The kubelet starts to evict pods when less than 10% or 15% of the node's disk is free. Set this above that.
    #reserve = "100GiB"
    # With no [[include]], hrrd captures the processes that use a GPU, and the busy ones.
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hrrd
  namespace: hrrd
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: hrrd}
  updateStrategy:
    # No surge: a node's archive has one writer.
    rollingUpdate: {maxUnavailable: 10%, maxSurge: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: hrrd}
      annotations:
        kubectl.kubernetes.io/default-container: hrrd
    spec:
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - {operator: Exists, effect: NoSchedule} # GPU nodes are usually tainted
      securityContext:
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
        seLinuxOptions: {type: spc_t} # an ordinary container's type may not read other processes
      initContainers:
        # The kubelet makes the folder for root, and fsGroup does not apply to a hostPath.
        - name: own-archive
          image: hrrd
          imagePullPolicy: IfNotPresent
          command: [sh, -ec, "chown 0 /var/lib/hrrd; chmod 700 /var/lib/hrrd; chown 65532:65532 /var/lib/hrrd"]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 32Mi}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: archive, mountPath: /var/lib/hrrd}
      containers:
        - name: hrrd
          image: hrrd
          imagePullPolicy: IfNotPresent
          args: [serve]
          env:
            - name: HRRD_HOST_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # Where NVIDIA's runtime is the default, this is enough. Elsewhere, see daemonset-nvidia.yaml.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
          ports:
            - {name: hrrd-metrics, containerPort: 9713}
          readinessProbe:
            tcpSocket: {port: hrrd-metrics}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: hrrd-metrics}
            initialDelaySeconds: 60
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: 200m, memory: 512Mi} # its max_cpu: on a full node it gets no more than it asks for
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [PERFMON, SYS_PTRACE, DAC_READ_SEARCH]}
            readOnlyRootFilesystem: true
            appArmorProfile: {type: Unconfined} # the default profile may read only processes under that same profile
          volumeMounts:
            - {name: archive, mountPath: /var/lib/hrrd}
            - {name: configuration, mountPath: /etc/hrrd, readOnly: true}
            # The names of these folders give each pod's name and namespace.
            - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
            # It has the id of the tracepoint that gives a crash's stack.
            - {name: tracefs, mountPath: /sys/kernel/tracing, readOnly: true}
      volumes:
        # Not /var/lib/hrrd, which the systemd service would own.
        - name: archive
          hostPath: {path: /var/lib/hrrd-daemonset, type: DirectoryOrCreate}
        - name: configuration
          configMap: {name: hrrd}
        - name: pod-logs
          hostPath: {path: /var/log/pods, type: Directory}
        - name: tracefs
          hostPath: {path: /sys/kernel/tracing, type: Directory}
