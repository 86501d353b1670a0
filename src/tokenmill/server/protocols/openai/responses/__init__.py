"""`/v1/responses`. The server stores no responses, so this is only another wire format for a chat."""
