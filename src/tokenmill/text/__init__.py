"""Between text and token ids: tokenizers, chat templates and streamed output. Internal."""

from tokenmill.text.loading import load_tokenizer
from tokenmill.text.stream import TextStream
from tokenmill.text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer", "load_tokenizer"]
