# Prometheus alert rules. HrrdDown expects the scrape job to be called hrrd.
groups:
  - name: hrrd
    rules:
      - alert: HrrdDown
        expr: up{job="hrrd"} == 0 or hrrd_loop_age_seconds > 30
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "hrrd is not recording on {{ $labels.instance }}"}
      - alert: HrrdSourceFailed
        expr: hrrd_source_problem and on (job, instance, source) hrrd_source_state{state="failed"} == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.source }}: {{ $labels.reason }}"}
      - alert: HrrdNotWriting
        expr: hrrd_source_state{source="archive", state="failed"} == 1
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "Data is not reaching the disk on {{ $labels.instance }}; /healthz says why"}
      - alert: HrrdLosingSamples
        expr: |
          rate(hrrd_lost_samples_total[10m]) + rate(hrrd_archive_dropped_samples_total[10m])
            > 0.01 * rate(hrrd_samples_total[10m])
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "More than 1% of the samples are lost; lower the frequency, or check the disk"}
      - alert: HrrdProcessesWaiting
        expr: hrrd_waiting_processes > 0
        for: 15m
        labels: {severity: info}
        annotations: {summary: "Wanted processes are not captured; raise max_captures, or narrow the rules"}
      - alert: HrrdThrottled
        expr: hrrd_throttled_processes > 0
        for: 30m
        labels: {severity: info}
        annotations: {summary: "Less is recorded of some processes, to stay within max_cpu or max_memory"}
      - alert: HrrdReloadFailed
        expr: hrrd_config_ok == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The configuration has an error, and hrrd would not start with it"}
      - alert: HrrdLeftPaused
        expr: hrrd_paused == 1
        for: 2h
        labels: {severity: info}
        annotations: {summary: "hrrd is still paused; SIGUSR2 resumes it"}
      - alert: GpuHeldButIdle
        expr: |
          rate(hrrd_gpu_group_active_seconds_total{group="ALL", tile=""}[15m]) < 0.1
            and on (instance, pci_bdf) sum by (instance, pci_bdf) (hrrd_gpu_process_memory_bytes) > 2^30
        for: 15m
        labels: {severity: info}
        annotations: {summary: "A job holds {{ $labels.pci_bdf }} but hardly uses it; run hrrd report --gpu-idle"}
