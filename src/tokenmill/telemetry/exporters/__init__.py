"""Feeds Prometheus and OpenSearch, the monitoring services that operators already run. This package is internal."""
