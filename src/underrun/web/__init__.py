"""What the daemon's and the gateway's HTTP servers share: access, limits, TLS and alerts."""
