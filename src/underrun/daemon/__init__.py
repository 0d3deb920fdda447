"""What `underrun serve` puts around the monitor: HTTP, webhooks, alerts, reloads and systemd."""
