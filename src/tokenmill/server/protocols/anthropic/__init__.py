"""Anthropic's Messages API, which Claude Code speaks."""

from tokenmill.server.operation import Operation, model_operation
from tokenmill.server.protocols.anthropic.dialect import MESSAGES, count_tokens
from tokenmill.server.protocols.anthropic.schema import MessagesBody, PromptBody

OPERATIONS = [
    model_operation("/v1/messages", "Answer in the form of the Messages API", MESSAGES, MessagesBody),
    Operation(
        "POST",
        "/v1/messages/count_tokens",
        "Count the tokens of such a request's prompt",
        count_tokens,
        refuse=MESSAGES.refuse,
        body=PromptBody,
    ),
]
