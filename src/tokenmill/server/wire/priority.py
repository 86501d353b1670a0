"""How a request asks to be served as batch work. It has no way to ask for more than its key gives it."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from tokenmill.server.schema import Body

_LOW_TIERS = ("flex", "batch")


class PriorityBody(Body):
    """Any value is accepted, since clients send whichever tiers their usual provider sells."""

    priority: Any = Field(None, description='A number above 0, as in vLLM, or "batch" makes this a batch request.')
    service_tier: Any = Field(None, description='"flex" or "batch" makes this a batch request.')


def asks_for_batch(fields: Mapping[str, Any]) -> bool:
    priority = fields.get("priority")
    is_later = type(priority) in (int, float) and fields["priority"] > 0
    return is_later or priority == "batch" or fields.get("service_tier") in _LOW_TIERS
