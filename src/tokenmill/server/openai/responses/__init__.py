"""/v1/responses, without stored state: another wire format for a chat. Internal."""
