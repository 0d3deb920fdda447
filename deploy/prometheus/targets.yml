# One line for each GPU node. Prometheus notices changes by itself. The dashboards link to
# reports at these addresses, so use names that a browser can reach.
- targets:
    - 127.0.0.1:19400
