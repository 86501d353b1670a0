"""Ships samples and request records to OpenSearch, without anyone waiting for the cluster. Internal."""
