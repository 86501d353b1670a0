"""Builds the prompt that asks a code model to fill in the middle, between a prefix and a suffix."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from tokenmill.errors import InvalidRequestError
from tokenmill.llm.checks import check_prompt_chars, require_task
from tokenmill.text import Tokenizer
from tokenmill.types.request import Prompt
from tokenmill.types.sampling import SamplingParams

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

# These spell the tokens before the prefix, the suffix and the middle.
_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
)
_REPOSITORY = ("<|repo_name|>", "<repo_name>", "<reponame>")
_FILE_SEPARATOR = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
# A model that was trained on whole repositories may end the middle with any of these, instead of its chat's end token.
_ENDS = ("<|endoftext|>", "▁<EOT>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", *_REPOSITORY, *_FILE_SEPARATOR)


class SourceFile(NamedTuple):
    name: str
    text: str


@dataclass(frozen=True)
class Infill:
    """Holds a model's tokens for filling in the middle."""

    model: "ServedModel"
    before_prefix: int
    before_suffix: int
    before_middle: int

    @classmethod
    def find(cls, model: "ServedModel") -> "Infill | None":
        found = (_ids(model.tokenizer, spellings) for spellings in _SPELLINGS)
        return next((cls(model, *ids) for ids in found if len(ids) == 3), None)

    @classmethod
    def of(cls, model: "ServedModel", param: str) -> "Infill":
        """Refuses if the model lacks such tokens. `param` names the field that asked for them."""
        require_task(model.info, "generate")
        if infill := cls.find(model):
            return infill
        message = f"{model.info.name} has no fill-in-the-middle tokens, so it cannot take {param}. Use a code model."
        raise InvalidRequestError(message, param=param, code="unsupported_parameter")

    def prompt(self, prefix: str, suffix: str, other_files: Sequence[SourceFile] = ()) -> Prompt:
        num_chars = len(prefix) + len(suffix) + sum(len(name) + len(text) for name, text in other_files)
        check_prompt_chars(self.model.info, num_chars, "prompt")
        opening, _ = self.model.tokenizer.frame
        around = [self.before_prefix, *self._text(prefix), self.before_suffix, *self._text(suffix)]
        return Prompt([*opening, *self._context(other_files), *around, self.before_middle])

    def ending(self, params: SamplingParams) -> SamplingParams:
        """Adds the tokens that end the middle."""
        if params.ignore_eos:
            return params
        markers = (self.before_prefix, self.before_suffix, self.before_middle)
        return replace(params, stop_token_ids=(*params.stop_token_ids, *markers, *_ids(self.model.tokenizer, _ENDS)))

    def _context(self, files: Sequence[SourceFile]) -> list[int]:
        """Writes other files as models saw them in training: the repository's name, and each file after its own."""
        if not files:
            return []
        if not (separator := _ids(self.model.tokenizer, _FILE_SEPARATOR)[:1]):
            return self._text("".join(f"{text}\n\n" for _, text in files))
        repository = _ids(self.model.tokenizer, _REPOSITORY)[:1]
        ids = [*repository, *self._text("project\n")] if repository else []
        for name, text in (*files, SourceFile("file", "")):  # The protocol does not name the file that is being edited.
            ids += [*separator, *self._text(f"{name}\n{text}")]
        return ids

    def _text(self, text: str) -> list[int]:
        """Source code may well spell a control token, which must stay text."""
        return self.model.tokenizer.encode(text, add_special=False, parse_special=False)


def _ids(tokenizer: Tokenizer, spellings: Iterable[str]) -> list[int]:
    return [token for token in map(tokenizer.token_id, spellings) if token is not None]
