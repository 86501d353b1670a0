"""Feeds the monitoring services that operators already run: Prometheus and OpenSearch. Internal."""
