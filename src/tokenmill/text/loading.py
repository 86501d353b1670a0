"""From a checkpoint to its tokenizer."""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken

from tokenmill.checkpoint import Checkpoint
from tokenmill.errors import ModelError
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.vocabulary.folder import read_folder_vocabulary
from tokenmill.text.vocabulary.gguf import read_gguf_vocabulary
from tokenmill.text.vocabulary.publishers import follow_publisher


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    try:
        return _load(checkpoint)
    except (ModelError, KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:  # The library raises bare Exception, and BaseException when its Rust code panics.
        files = ", ".join(str(path) for path in checkpoint.tokenizer_files.values()) or "in the model's file"
        fault = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise ModelError(
            f"The tokenizer of {checkpoint.name} ({files}) is damaged: {fault}. Download or convert it again."
        ) from error


def _load(checkpoint: Checkpoint) -> Tokenizer:
    if checkpoint.convention == "gguf" and not checkpoint.tokenizer_files:
        vocabulary = read_gguf_vocabulary(checkpoint.config)
    else:
        vocabulary = read_folder_vocabulary(checkpoint)
    follow_publisher(vocabulary, checkpoint)
    backend, named = vocabulary.backend, vocabulary.named_tokens
    backend.encode("ꙮ")  # A vocabulary without its unknown token should fail now, and not in some request.

    configs = (checkpoint.generation_config, checkpoint.config)
    for name in ("bos_token", "eos_token"):
        spellings = [backend.id_to_token(token_id) for config in configs for token_id in _ids(config, f"{name}_id")]
        if spellings and spellings[0]:
            named.setdefault(name, spellings[0])
    for name, spelling in checkpoint.named_tokens.items():
        if backend.token_to_id(spelling) is None:
            raise ModelError(f"The {name} {spelling!r} is not in the vocabulary of {checkpoint.name}. Correct it.")
        backend.add_special_tokens([AddedToken(spelling, special=True, normalized=False)])

    end_ids = vocabulary.end_ids.union(*(_ids(config, "eos_token_id") for config in configs))
    if "eos_token" in named and (own_end := backend.token_to_id(named["eos_token"])) is not None:
        end_ids.add(own_end)
    return Tokenizer(backend, {**named, **checkpoint.named_tokens}, end_ids, vocabulary.chat_template)


def _ids(config: Mapping[str, Any], key: str) -> list[int]:
    """A config gives one id, a list of them, or null or -1 for none."""
    value = config.get(key)
    values = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(number, int | float) and number % 1 == 0 and number < 1 << 31 for number in values):
        raise ModelError(f"The model's config gives {key} as {value!r}. Make it a token id, or a list of them.")
    return [int(number) for number in values if number >= 0]
