"""Turns a text, a conversation or one of Inferflow's queries into the token ids that a model takes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tokenmill.llm.checks import require_task
from tokenmill.text import inferflow_template
from tokenmill.text.image_marks import ImageMarks
from tokenmill.text.structure.answer_format import AnswerFormat
from tokenmill.types.predictions import MaskCandidate
from tokenmill.types.query import Query
from tokenmill.types.request import EncoderTask, Prompt

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

_MODELS_OWN = Query()


def from_text(
    model: "ServedModel", text: str | list[int], *, add_special: bool = True, templates: Query = _MODELS_OWN
) -> Prompt:
    """A decoder-only model continues the text as it is. An encoder-decoder model applies its input templates."""
    require_task(model.info, "generate")
    query = replace(templates, text=text if isinstance(text, str) else "")
    if not isinstance(text, str):
        ids = text
    elif model.info.is_encoder_decoder and (query.encoder_input_template or model.settings.encoder_template):
        return from_query(model, query)
    else:
        ids = model.tokenizer.encode(text, add_special=add_special)
    return Prompt(ids, _decoder_ids(model, query) if model.info.is_encoder_decoder else ())


def chat_template(model: "ServedModel") -> str:
    """Gives the checkpoint's template, which counts as empty if one of Inferflow's templates replaces it."""
    settings = model.settings
    replacement = settings.encoder_template if model.info.is_encoder_decoder else settings.decoder_template
    return "" if replacement else model.tokenizer.chat_source


def plain_chat_format(model: "ServedModel") -> AnswerFormat:
    """Gives the format of a chat's answer for a caller that has one text to show, and no place for reasoning."""
    return AnswerFormat.plain(model.tokenizer, chat_template(model))


def from_messages(
    model: "ServedModel",
    messages: Sequence[Mapping[str, Any]],
    variables: Mapping[str, Any] | None = None,
    *,
    continues: bool = False,
    marks: ImageMarks | None = None,
) -> Prompt:
    """Few encoder-decoder models have a chat template. The others read the messages as paragraphs."""
    require_task(model.info, "generate")
    if marks and marks.images:
        assert model.images is not None
        return model.images.prompt(messages, marks, variables or {}, continues)
    if not model.info.is_encoder_decoder and (template := model.settings.decoder_template):
        return Prompt(inferflow_template.encode_chat(model.tokenizer, template, messages))
    if chat_template(model) or not model.info.is_encoder_decoder:
        return from_text(model, model.tokenizer.encode_chat(messages, variables, continues=continues))
    texts = [message.get("content") or "" for message in messages]
    answer_start = texts.pop() if messages[-1]["role"] == "assistant" else ""
    return from_query(model, Query(text="\n\n".join(filter(None, texts)), res_prefix=answer_start))


def from_query(model: "ServedModel", query: Query) -> Prompt:
    require_task(model.info, "generate")
    tokenizer, settings = model.tokenizer, model.settings
    if not model.info.is_encoder_decoder:
        return Prompt(inferflow_template.encode_query(tokenizer, settings.decoder_template, query))
    ids = inferflow_template.encode_encoder_input(tokenizer, settings.encoder_template, query)
    return Prompt(ids, _decoder_ids(model, query))


def masks_of_query(model: "ServedModel", query: Query) -> EncoderTask[list[list[MaskCandidate]]]:
    ids = inferflow_template.encode_masked_input(model.tokenizer, model.settings.encoder_template, query)
    return model.encoder("fill-mask").mask_filling(ids)


def _decoder_ids(model: "ServedModel", query: Query) -> list[int]:
    template = model.settings.decoder_template or "{res_prefix}"
    return inferflow_template.encode_query(model.tokenizer, template, query)
