"""The Prometheus metrics: each is declared once, and read from a snapshot of the daemon."""
