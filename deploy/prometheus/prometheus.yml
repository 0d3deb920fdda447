# To add underrun to a Prometheus that you have, copy its scrape job, rules.yml and targets.yml.
global:
  scrape_interval: 15s
  evaluation_interval: 30s

rule_files: [rules.yml]

scrape_configs:
  # The rules and the gateway's settings know the job by this name. The dashboards link to a
  # daemon at its `instance` label, so leave that as host:port.
  - job_name: underrun
    file_sd_configs:
      - files: [targets.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]
