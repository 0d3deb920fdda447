# Each alert has an entry in docs/runbook.md. Those labelled `capture` go to the gateway.
groups:
  - name: underrun.records
    rules:
      # Misses nothing between scrapes, and takes no gap in sampling for idleness.
      - record: gpu:underrun_utilization:ratio_rate5m
        expr: |
          rate(underrun_gpu_busy_seconds_total[5m])
          / (rate(underrun_gpu_observed_seconds_total[5m]) > 0)
      # One series a job, with its owner, however many nodes it spans.
      - record: job_id:underrun_info:group
        expr: |
          topk by (job_id) (
            1, group by (job_id, kind, user, account, job_namespace, workload) (underrun_job_info)
          )
      - record: job_id:underrun_allocated_gpus:rate5m
        expr: |
          sum by (job_id) (rate(underrun_job_gpu_allocated_seconds_total[5m]))
          * on (job_id) group_left (user, account, job_namespace) job_id:underrun_info:group
      - record: job_id:underrun_idle_gpus:rate5m
        expr: |
          sum by (job_id) (rate(underrun_job_gpu_idle_seconds_total[5m]))
          * on (job_id) group_left (user, account, job_namespace) job_id:underrun_info:group

  - name: underrun.jobs
    rules:
      # The least used GPU counts, since ranks that wait for a straggler in NCCL read 100%.
      - alert: UnderrunLowUtilization
        expr: |
          min by (job_id) (
            underrun_job_gpu_info * on (instance, uuid) group_left ()
            (gpu:underrun_utilization:ratio_rate5m unless on (instance, uuid) underrun_gpu_processes == 0)
          )
          * on (job_id) group_left (user, account, job_namespace) job_id:underrun_info:group
          < 0.5
        for: 10m
        # Not `info`, which kube-prometheus-stack's Alertmanager inhibits for every receiver.
        labels: {severity: warning, capture: "true"}
        annotations:
          summary: A GPU of job {{ $labels.job_id }} is busy {{ $value | humanizePercentage }} of the time.
      - alert: UnderrunAllocatedButIdle
        expr: |
          count by (job_id) (underrun_job_gpu_info and on (instance, uuid) underrun_gpu_processes == 0)
          * on (job_id) group_left (user, account, job_namespace) job_id:underrun_info:group
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_id }} holds {{ $value }} GPU(s) with no process on them.
      # Ranks wait while one of them validates or saves, and a suspended job does not hang.
      - alert: UnderrunJobHangs
        expr: |
          min by (job_id) (
            underrun_process_stalled_seconds
            unless on (instance, job_id, rank) underrun_process_stopped == 1
            unless on (instance, job_id)
              rate(underrun_job_gpu_explained_idle_seconds_total{cause="idle"}[5m]) > 0
          )
          * on (job_id) group_left (user, account, job_namespace) job_id:underrun_info:group
          > 900
        for: 2m
        labels: {severity: warning, capture: "true"}
        annotations:
          summary: Job {{ $labels.job_id }} has made no progress for {{ $value | humanizeDuration }}.

  - name: underrun.gpus
    rules:
      # Not increase(), which misses a counter that appears with its first error.
      - alert: UnderrunXidError
        expr: time() - underrun_gpu_xid_last_seen_timestamp_seconds < 900
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.instance }} reported XID {{ $labels.xid }}.
      # The power cap is left out: a GPU that works hard is meant to reach it.
      - alert: UnderrunGpuThrottled
        expr: |
          avg_over_time(
            underrun_gpu_clock_event{reason=~"hardware|hardware_thermal|software_thermal|power_brake"}[5m]
          ) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.instance }} is slowed down ({{ $labels.reason }}).
      - alert: UnderrunGpuDown
        expr: underrun_gpu_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.instance }} does not answer.

  - name: underrun.daemons
    rules:
      - alert: UnderrunDaemonDown
        expr: up{job="underrun"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Prometheus cannot scrape the daemon at {{ $labels.instance }}.
      - alert: UnderrunSamplerStale
        expr: |
          (underrun_source_up == 0 or time() - underrun_source_last_success_timestamp_seconds > 300)
          unless on (instance) underrun_paused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The daemon at {{ $labels.instance }} gets no readings from {{ $labels.source }}.
      - alert: UnderrunStoreHangs
        expr: underrun_store_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The data directory of the daemon at {{ $labels.instance }} does not answer.
      - alert: UnderrunCapturesFailing
        expr: |
          sum without (trigger) (increase(underrun_capture_failures_total[1h])) >= 3
          and sum without (trigger) (increase(underrun_capture_failures_total[1h]))
          > sum without (trigger) (increase(underrun_captures_total[1h]))
        labels: {severity: warning}
        annotations:
          summary: Most of the last hour's captures at {{ $labels.instance }} failed.
