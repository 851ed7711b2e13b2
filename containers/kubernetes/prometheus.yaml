# For prometheus.yml: scrapes the DaemonSet and every sidecar. Prometheus needs the right to list and watch pods.
scrape_configs:
  - job_name: hrrd
    # Where hrrd itself names a process's pod and namespace, those labels win over the ones of hrrd's own pod.
    honor_labels: true
    kubernetes_sd_configs:
      - role: pod
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_container_port_name, __meta_kubernetes_pod_phase]
        regex: hrrd-metrics;Running
        action: keep
      - source_labels: [__meta_kubernetes_pod_node_name]
        target_label: node
      - source_labels: [__meta_kubernetes_namespace]
        target_label: namespace
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: pod
