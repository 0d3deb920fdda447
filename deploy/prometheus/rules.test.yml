# promtool test rules rules.test.yml
rule_files: [rules.yml]

tests:
  - name: a job's least used GPU raises one alert, across nodes
    interval: 1m
    input_series:
      - {series: 'underrun_job_info{instance="a", job_id="1", user="ann"}', values: 1x40}
      - {series: 'underrun_job_info{instance="b", job_id="1", user="ann", workload="1_2"}', values: 1x40}
      - {series: 'underrun_job_gpu_info{instance="a", job_id="1", uuid="A"}', values: 1x40}
      - {series: 'underrun_job_gpu_info{instance="b", job_id="1", uuid="B"}', values: 1x40}
      - {series: 'underrun_gpu_observed_seconds_total{instance="a", uuid="A"}', values: 0+60x40}
      - {series: 'underrun_gpu_observed_seconds_total{instance="b", uuid="B"}', values: 0+60x40}
      - {series: 'underrun_gpu_busy_seconds_total{instance="a", uuid="A"}', values: 0+60x40}
      - {series: 'underrun_gpu_busy_seconds_total{instance="b", uuid="B"}', values: 0+60x10 615+15x29}
      - {series: 'underrun_job_gpu_allocated_seconds_total{instance="a", job_id="1"}', values: 0+60x40}
      - {series: 'underrun_job_gpu_allocated_seconds_total{instance="b", job_id="1"}', values: 0+60x40}
      - {series: 'underrun_job_gpu_idle_seconds_total{instance="b", job_id="1"}', values: 0x10 45+45x29}
    alert_rule_test:
      - {eval_time: 20m, alertname: UnderrunLowUtilization}
      - eval_time: 30m
        alertname: UnderrunLowUtilization
        exp_alerts:
          - exp_labels: {job_id: "1", user: ann, severity: warning, capture: "true"}
            exp_annotations: {summary: A GPU of job 1 is busy 25% of the time.}
    promql_expr_test:
      - eval_time: 30m
        expr: job_id:underrun_idle_gpus:rate5m / job_id:underrun_allocated_gpus:rate5m
        exp_samples: [{labels: '{job_id="1", user="ann"}', value: 0.375}]

  - name: an empty GPU, one with no job and one with no readings are not low
    interval: 1m
    input_series:
      - {series: 'underrun_job_info{instance="a", job_id="1", user="ann"}', values: 1x40}
      - {series: 'underrun_job_gpu_info{instance="a", job_id="1", uuid="empty"}', values: 1x40}
      - {series: 'underrun_job_gpu_info{instance="a", job_id="1", uuid="unread"}', values: 1x40}
      - {series: 'underrun_gpu_processes{instance="a", uuid="empty"}', values: 0x40}
      - {series: 'underrun_gpu_observed_seconds_total{instance="a", uuid="empty"}', values: 0+60x40}
      - {series: 'underrun_gpu_observed_seconds_total{instance="a", uuid="free"}', values: 0+60x40}
      - {series: 'underrun_gpu_observed_seconds_total{instance="a", uuid="unread"}', values: 60x40}
      - {series: 'underrun_gpu_busy_seconds_total{instance="a", uuid="empty"}', values: 0x40}
      - {series: 'underrun_gpu_busy_seconds_total{instance="a", uuid="free"}', values: 0x40}
      - {series: 'underrun_gpu_busy_seconds_total{instance="a", uuid="unread"}', values: 60x40}
    alert_rule_test:
      - {eval_time: 35m, alertname: UnderrunLowUtilization}
      - {eval_time: 25m, alertname: UnderrunAllocatedButIdle}
      - eval_time: 35m
        alertname: UnderrunAllocatedButIdle
        exp_alerts:
          - exp_labels: {job_id: "1", user: ann, severity: warning}
            exp_annotations: {summary: Job 1 holds 1 GPU(s) with no process on them.}

  - name: a job hangs, but not one that is suspended, is idle or has a rank at work
    interval: 1m
    input_series:
      - {series: 'underrun_job_info{instance="a", job_id="hung"}', values: 1x30}
      - {series: 'underrun_job_info{instance="a", job_id="suspended"}', values: 1x30}
      - {series: 'underrun_job_info{instance="a", job_id="validating"}', values: 1x30}
      - {series: 'underrun_job_info{instance="a", job_id="notebook"}', values: 1x30}
      - {series: 'underrun_process_stalled_seconds{instance="a", job_id="notebook", rank="0"}', values: 0+60x30}
      - {series: 'underrun_job_gpu_explained_idle_seconds_total{instance="a", job_id="notebook", cause="idle"}', values: _x5 0+60x25}
      - {series: 'underrun_process_stalled_seconds{instance="a", job_id="hung", rank="0"}', values: 0+60x30}
      - {series: 'underrun_process_stalled_seconds{instance="a", job_id="suspended", rank="0"}', values: 0+60x30}
      - {series: 'underrun_process_stopped{instance="a", job_id="suspended", rank="0"}', values: 1x30}
      - {series: 'underrun_process_stalled_seconds{instance="a", job_id="validating", rank="0"}', values: 0x30}
      - {series: 'underrun_process_stalled_seconds{instance="a", job_id="validating", rank="1"}', values: 0+60x30}
    alert_rule_test:
      - {eval_time: 15m, alertname: UnderrunJobHangs}
      - eval_time: 20m
        alertname: UnderrunJobHangs
        exp_alerts:
          - exp_labels: {job_id: hung, severity: warning, capture: "true"}
            exp_annotations: {summary: Job hung has made no progress for 20m 0s.}

  - name: faults of GPUs
    interval: 1m
    input_series:
      - {series: 'underrun_gpu_xid_last_seen_timestamp_seconds{instance="a", gpu="0", xid="79"}', values: _x5 300x30}
      - {series: 'underrun_gpu_clock_event{instance="a", gpu="0", reason="hardware_thermal"}', values: 1x30}
      - {series: 'underrun_gpu_clock_event{instance="a", gpu="0", reason="power_cap"}', values: 1x30}
      - {series: 'underrun_gpu_clock_event{instance="a", gpu="1", reason="hardware"}', values: 0x8 1 0x20}
      - {series: 'underrun_gpu_up{instance="a", gpu="0"}', values: 1x5 0x20}
      - {series: 'underrun_gpu_up{instance="a", gpu="1"}', values: 1x30}
    alert_rule_test:
      - eval_time: 6m
        alertname: UnderrunXidError
        exp_alerts:
          - exp_labels: {instance: a, gpu: "0", xid: "79", severity: warning}
            exp_annotations: {summary: GPU 0 of a reported XID 79.}
      - {eval_time: 25m, alertname: UnderrunXidError}
      - eval_time: 14m
        alertname: UnderrunGpuThrottled
        exp_alerts:
          - exp_labels: {instance: a, gpu: "0", reason: hardware_thermal, severity: warning}
            exp_annotations: {summary: GPU 0 of a is slowed down (hardware_thermal).}
      - eval_time: 10m
        alertname: UnderrunGpuDown
        exp_alerts:
          - exp_labels: {instance: a, gpu: "0", severity: critical}
            exp_annotations: {summary: GPU 0 of a does not answer.}

  - name: faults of daemons
    interval: 1m
    input_series:
      - {series: 'up{job="underrun", instance="down"}', values: 0x30}
      - {series: 'up{job="other", instance="other"}', values: 0x30}
      - {series: 'underrun_source_up{instance="failing", source="nvml"}', values: 0x30}
      - {series: 'underrun_source_up{instance="paused", source="nvml"}', values: 0x30}
      - {series: 'underrun_paused{instance="paused"}', values: 1x30}
      - {series: 'underrun_source_last_success_timestamp_seconds{instance="stuck", source="host"}', values: 60x30}
      - {series: 'underrun_source_last_success_timestamp_seconds{instance="well", source="host"}', values: 0+60x30}
      - {series: 'underrun_capture_failures_total{instance="failing", trigger="alert"}', values: 0x10 4x20}
      - {series: 'underrun_captures_total{instance="failing", trigger="manual"}', values: 0x10 1x20}
      - {series: 'underrun_capture_failures_total{instance="well", trigger="alert"}', values: 0x10 4x20}
      - {series: 'underrun_captures_total{instance="well", trigger="manual"}', values: 0x10 9x20}
      - {series: 'underrun_store_up{instance="failing"}', values: 0x30}
      - {series: 'underrun_store_up{instance="well"}', values: 1x7 0x1 1x20}
    alert_rule_test:
      - eval_time: 9m
        alertname: UnderrunStoreHangs
        exp_alerts:
          - exp_labels: {instance: failing, severity: warning}
            exp_annotations: {summary: The data directory of the daemon at failing does not answer.}
      - eval_time: 10m
        alertname: UnderrunDaemonDown
        exp_alerts:
          - exp_labels: {job: underrun, instance: down, severity: warning}
            exp_annotations: {summary: Prometheus cannot scrape the daemon at down.}
      - eval_time: 15m
        alertname: UnderrunSamplerStale
        exp_alerts:
          - exp_labels: {instance: failing, source: nvml, severity: warning}
            exp_annotations: {summary: The daemon at failing gets no readings from nvml.}
          - exp_labels: {instance: stuck, source: host, severity: warning}
            exp_annotations: {summary: The daemon at stuck gets no readings from host.}
      - eval_time: 20m
        alertname: UnderrunCapturesFailing
        exp_alerts:
          - exp_labels: {instance: failing, severity: warning}
            exp_annotations: {summary: Most of the last hour's captures at failing failed.}
