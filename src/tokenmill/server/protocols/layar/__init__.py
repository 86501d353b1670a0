"""Certara Layar's protocol for answers from documents."""

from tokenmill.server.operation import model_operation
from tokenmill.server.protocols.layar.dialect import GENERATE
from tokenmill.server.protocols.layar.schema import GenerateBody

OPERATIONS = [
    model_operation("/generate /layar/gpt/generate", "Answer from documents", GENERATE, GenerateBody, access="reader"),
]
