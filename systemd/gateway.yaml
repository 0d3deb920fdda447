# The gateway's settings, for /etc/underrun on the machine that runs Prometheus and Alertmanager.
listen: 127.0.0.1:19401
prometheus:
  url: http://127.0.0.1:9090
daemons:
  token_file: control.token
auth:
  control_token_file: control.token
  read_token_file: read.token
