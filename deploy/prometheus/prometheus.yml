# To add underrun to a Prometheus that you have, copy its scrape job and its rule file.
global:
  scrape_interval: 15s
  evaluation_interval: 30s

rule_files: [rules.yml]

scrape_configs:
  # The rules know the job by this name. The gateway reaches a daemon at its `instance` label,
  # so leave that as host:port.
  - job_name: underrun
    file_sd_configs:
      - files: [targets.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]
