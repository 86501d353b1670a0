"""What some publishers' tokenizers do in Python code, which their files do not say and which is never run here.

Such code appends tokens to the vocabulary, puts tokens before a prompt, builds the prompt of a conversation, and ends
an answer at the next turn's marker. docs/reference/models.md lists what each family gets.
"""

import json
import logging
from collections.abc import Callable, Mapping
from typing import Any

from tokenizers import AddedToken

from tokenmill.checkpoint import Checkpoint
from tokenmill.errors import ModelError
from tokenmill.text.vocabulary import Vocabulary, algorithms

_log = logging.getLogger(__name__)

# ChatGLM2 and 3 call two tokens sop and eop. Spelled so, they would be found in "philosophy" and "people", so they
# get the spelling that their publisher gave them in GLM-4.
CHATGLM_SPELLINGS = {"sop": "<sop>", "eop": "<eop>"}
_CHATGLM2_TOKENS = ("[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>")
_CHATGLM3_ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")

# The keys are values of the tokenizer's language_codes, and the languages are in the order of their ids.
_M2M100_LANGUAGES = {
    "m2m100": "af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu ha he hi hr "
    "ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr ms my ne nl no ns oc or pa pl ps "
    "pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk ur uz vi wo xh yi yo zh zu",
    "wmt21": "en ha is ja cs ru zh de",
}

# A vocabulary that has all the tokens of a group ends an answer at any of them. A GGUF file keeps only one end token,
# and some generation configs lack the one that follows a tool call.
_END_TOKEN_GROUPS = (
    ("<|return|>", "<|call|>"),  # These are gpt-oss's.
    ("<turn|>", "<|tool_response>", "<eos>"),  # These are Gemma 4's.
    ("<|user|>", "<|observation|>"),  # GLM and ChatGLM3 end an answer by opening the next turn.
)

_CHATGLM2_TEMPLATE = (
    "[gMASK]<sop>{% set turn = namespace(number=0) %}{% for message in messages %}"
    "{% if message.role == 'user' %}{% set turn.number = turn.number + 1 %}"
    "{{ '[Round %d]\n\n问：' % turn.number + message.content + '\n\n答：' }}"
    "{% else %}{{ message.content + '\n\n' }}{% endif %}{% endfor %}"
)
# The publisher encodes the line break and the message apart, so that each begins with SentencePiece's space.
_CHATGLM3_TEMPLATE = (
    "[gMASK]<sop>{% for message in messages %}{{ '<|' + message.role + '|>\n ' + message.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_BAICHUAN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ {'user': user_marker, 'assistant': assistant_marker}.get(message.role, '') + message.content }}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'assistant' %}{{ assistant_marker }}{% endif %}"
)
# Every chat model has these ids in its generation config, which GGUF does not keep.
_BAICHUAN_MARKER_IDS = {"user": 195, "assistant": 196}
_INTERNLM_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'assistant' %}{{ '<|Bot|>:' + message.content + '<eoa>\n' }}"
    "{% else %}{{ ('<|User|>:' if message.role == 'user' else '<|System|>:') + message.content + '\n' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|Bot|>:{% endif %}"
)


def appended_tokens(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> list[str]:
    """Gives the control tokens that follow the pieces of a SentencePiece file, in the order of their ids."""
    match checkpoint.architecture:
        case "chatglm":
            return [*_CHATGLM2_TOKENS, *(() if _is_chatglm2(checkpoint, settings) else _CHATGLM3_ROLES)]
        case "m2m_100":
            return [f"__{code}__" for code in _M2M100_LANGUAGES[settings.get("language_codes", "m2m100")].split()]
        case "t5":
            return [f"<extra_id_{number}>" for number in reversed(range(settings.get("extra_ids", 100)))]
    return []


def follow_publisher(vocabulary: Vocabulary, checkpoint: Checkpoint) -> None:
    """Completes a vocabulary that has been read from any kind of file. A chat template in the files is kept."""
    if complete := _FAMILIES.get(checkpoint.architecture):
        complete(vocabulary, checkpoint)
    controls = {token.content: id_ for id_, token in vocabulary.backend.get_added_tokens_decoder().items()}
    for group in _END_TOKEN_GROUPS:
        if controls.keys() >= set(group):
            vocabulary.end_ids.update(controls[spelling] for spelling in group)
    if "<|return|>" in controls and "<|end|>" in controls:  # In Harmony, <|end|> ends one message of an answer.
        vocabulary.end_ids.discard(controls["<|end|>"])
    template = vocabulary.chat_template or ""
    # MiniCPM's template, also in its releases as Llama, counts on the tokenizer to add BOS to the rendered text.
    if "'<用户>'" in template and "bos_token" not in template and "<s>" not in template:
        vocabulary.chat_template = "{{ bos_token }}" + template


def _chatglm(vocabulary: Vocabulary, checkpoint: Checkpoint) -> None:
    backend, settings = vocabulary.backend, vocabulary.settings
    if backend.token_to_id("<sop>") is None:
        return  # This is someone's own tokenizer.json, which is followed as it is.
    algorithms.frame(backend, ["[gMASK]", "<sop>"], [])
    names = _names(checkpoint, settings)
    if template := vocabulary.chat_template:
        # One revision of ChatGLM3's template has a space after the role, which the publisher's own prompts lack.
        vocabulary.chat_template = template.replace("[gMASK]sop", "[gMASK]<sop>").replace("|> \n ", "|>\n ")
    elif _is_chatglm2(checkpoint, settings):
        vocabulary.chat_template = _CHATGLM2_TEMPLATE
    elif "chatglm3" in names and "base" not in names:
        vocabulary.chat_template = _CHATGLM3_TEMPLATE


def _is_chatglm2(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> bool:
    """The two generations have the same config keys and the same SentencePiece file, so only a name can tell."""
    names = _names(checkpoint, settings)
    return "chatglm2" in names and "chatglm3" not in names


def _baichuan(vocabulary: Vocabulary, checkpoint: Checkpoint) -> None:
    is_chat_gguf = checkpoint.convention == "gguf" and "chat" in _names(checkpoint, vocabulary.settings)
    definitions = []
    for role, usual_id in _BAICHUAN_MARKER_IDS.items():
        token_id = checkpoint.generation_config.get(f"{role}_token_id", usual_id if is_chat_gguf else None)
        if not (type(token_id) is int and token_id >= 0 and (marker := vocabulary.backend.id_to_token(token_id))):
            return  # This is a base model.
        _make_control(vocabulary, marker)
        definitions.append(f"{{% set {role}_marker = {json.dumps(marker)} %}}")
    vocabulary.chat_template = vocabulary.chat_template or "".join([*definitions, _BAICHUAN_TEMPLATE])


def _internlm(vocabulary: Vocabulary, checkpoint: Checkpoint) -> None:
    if (end_of_answer := vocabulary.backend.token_to_id("<eoa>")) is None:
        return
    _make_control(vocabulary, "<eoa>")
    vocabulary.end_ids.add(end_of_answer)
    if "chat" in _names(checkpoint, vocabulary.settings):  # The base models have the same vocabulary.
        vocabulary.chat_template = vocabulary.chat_template or _INTERNLM_TEMPLATE


def _m2m100(vocabulary: Vocabulary, checkpoint: Checkpoint) -> None:
    """NLLB is of this family too. Its tokens are its language codes, and its class overrules its tokenizer.json."""
    backend, settings = vocabulary.backend, vocabulary.settings
    language = settings.get("src_lang")
    spellings = (f"__{language}__", str(language)) if language else ("__en__", "eng_Latn")
    controls = {token.content for token in backend.get_added_tokens_decoder().values()}
    if source := next((spelling for spelling in spellings if spelling in controls), None):
        end = vocabulary.named_tokens["eos_token"]
        algorithms.frame(backend, *(([], [end, source]) if settings.get("legacy_behaviour") else ([source], [end])))
    elif language:
        raise ModelError(f"{checkpoint.name} has no token for its src_lang {language!r:.40}. Correct its code.")


def _xverse(_vocabulary: Vocabulary, checkpoint: Checkpoint) -> None:
    if checkpoint.convention == "gguf" and "tokenizer.ggml.scores" not in checkpoint.config:
        message = (
            "The conversion of %s to GGUF dropped its tokenizer's merges, so prompts may be cut into other tokens "
            "than it was trained on. Use the model's own folder instead."
        )
        _log.warning(message, checkpoint.name)


def _names(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> str:
    """Joins the names that its user and its files give the model, in lower case and without parent folders."""
    in_config = (checkpoint.config.get(key) for key in ("_name_or_path", "general.name"))
    names = filter(None, (checkpoint.name, settings.get("name_or_path"), *in_config))
    return " ".join(str(name).rstrip("/").rpartition("/")[2] for name in names).lower()


def _make_control(vocabulary: Vocabulary, spelling: str) -> None:
    """A template can write a control token, and a message cannot."""
    vocabulary.backend.add_tokens([AddedToken(spelling, special=True, normalized=False)])


_FAMILIES: dict[str, Callable[[Vocabulary, Checkpoint], None]] = {
    "chatglm": _chatglm,
    "baichuan": _baichuan,
    "internlm": _internlm,
    "m2m_100": _m2m100,
    "xverse": _xverse,
}
