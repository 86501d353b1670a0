"""OpenAI's protocol under `/v1`, and vLLM's routes for the tokenizer."""

from tokenmill.server.operation import STRING, Operation, model_operation
from tokenmill.server.protocols.openai import models, tokenizing
from tokenmill.server.protocols.openai.chat import CHAT
from tokenmill.server.protocols.openai.completions import COMPLETIONS, CompletionBody
from tokenmill.server.protocols.openai.responses.dialect import RESPONSES
from tokenmill.server.protocols.openai.responses.schema import ResponsesBody
from tokenmill.server.wire.bodies import ChatBody

OPERATIONS = [
    model_operation("/v1/chat/completions", "Answer a conversation", CHAT, ChatBody),
    model_operation("/v1/completions", "Continue a prompt", COMPLETIONS, CompletionBody),
    model_operation("/v1/responses", "Answer in the form of the Responses API", RESPONSES, ResponsesBody),
    Operation(
        "POST",
        "/tokenize",
        "Turn a prompt or a conversation into token ids",
        tokenizing.tokenize,
        body=tokenizing.TokenizeTextBody | tokenizing.TokenizeChatBody,
    ),
    Operation("POST", "/detokenize", "Turn token ids into text", tokenizing.detokenize, body=tokenizing.DetokenizeBody),
    Operation(
        "GET",
        "/tokenizer_info",
        "Get a model's special tokens and chat template",
        tokenizing.tokenizer_info,
        query={"model": STRING},
    ),
    Operation("GET", "/v1/models", "List the served models", models.list_models),
    Operation("GET", "/v1/models/{name:path}", "Describe one model", models.retrieve_model),
]
