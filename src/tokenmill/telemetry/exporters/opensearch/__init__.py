"""Ships samples and request records to OpenSearch, without any request waiting for it. This package is internal."""
