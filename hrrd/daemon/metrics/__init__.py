"""What the daemon serves to Prometheus and to health checks."""
