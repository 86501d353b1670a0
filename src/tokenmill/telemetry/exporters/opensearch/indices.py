"""Defines what is stored in OpenSearch: an index per kind of document and day, and a template that types its fields."""

import json
import time
from typing import Literal

from tokenmill.telemetry.documents import Document

FORMAT_VERSION = 1  # The version is part of every index name, so that a later format never meets these mappings.

Kind = Literal["samples", "requests"]

TEMPLATE_NAME = f"tokenmill-v{FORMAT_VERSION}"
TEMPLATE: Document = {
    "index_patterns": [f"{TEMPLATE_NAME}-*"],
    "version": FORMAT_VERSION,
    "template": {
        "settings": {"number_of_shards": 1, "auto_expand_replicas": "0-1"},
        "mappings": {
            # Left to guess, the cluster would split model names into words, take "2026-01-01" for a date,
            # and cut every rate to an integer if the first one happened to be 0.
            "date_detection": False,
            "dynamic_templates": [
                {"words": {"match_mapping_type": "string", "mapping": {"type": "keyword", "ignore_above": 1024}}},
                {"rates": {"match": "*_per_s", "mapping": {"type": "double"}}},
                {"shares": {"match": "*_percent", "mapping": {"type": "double"}}},
                {"durations": {"match": "*_ms", "mapping": {"type": "double"}}},
                {"timings": {"path_match": "timings.*.*", "mapping": {"type": "double"}}},
                {"instants": {"match": "*_unix", "mapping": {"type": "double"}}},
            ],
            "properties": {"@timestamp": {"type": "date"}},
        },
    },
}


def bulk_entry(kind: Kind, document_id: str, unix: float, document: Document) -> bytes:
    """Returns the two lines that create one document in a bulk request.

    Sending them twice is safe, because the second attempt finds its own id in the same index and stores nothing.
    """
    index = f"{TEMPLATE_NAME}-{kind}-{time.strftime('%Y.%m.%d', time.gmtime(unix))}"
    action = {"create": {"_index": index, "_id": document_id}}
    return f"{json.dumps(action)}\n{json.dumps({'@timestamp': round(unix * 1000)} | document)}\n".encode()
