# To add underrun to an Alertmanager that you have, copy its route (as the first) and its receiver.
# End your routes with a catch-all, as here: an alert that matches any route skips the root's receiver.
route:
  receiver: people
  group_by: [alertname, job_id, instance]
  routes:
    - receiver: underrun
      matchers: ['capture="true"']
      group_by: [alertname, job_id]
      group_wait: 10s
      # An alert that a cooldown holds back is captured at a repeat. Other repeats do nothing.
      group_interval: 1m
      repeat_interval: 5m
      continue: true
    - receiver: people

receivers:
  - name: underrun
    webhook_configs:
      - url: http://127.0.0.1:19401/api/v1/alerts
        send_resolved: false
        http_config:
          authorization:
            credentials_file: /etc/underrun/control.token
  # Add your mail, chat or pager here.
  - name: people
