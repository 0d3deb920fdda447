apiVersion: 1
providers:
  - name: underrun
    folder: underrun
    type: file
    options: {path: /etc/grafana/underrun}
