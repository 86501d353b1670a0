"""Text as it is generated: whole characters only, and nothing of a stop string."""

import codecs
from collections.abc import Sequence

from tokenmill.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_MAX_PARTIAL_BYTES = 3


class TextStream:
    """Decodes the continuation of a prompt. The work for a token does not depend on how many came before it."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: Sequence[str] = ()) -> None:
        self.stopped = False
        self.stop_string: str | None = None  # This is the one that stopped the text.
        self._pieces = tokenizer.pieces
        self._stop = [string for string in stop if string]
        self._initials = {string[0] for string in self._stop}
        self._held = ""  # This could still grow into a stop string.
        self._utf8 = _Utf8Decoder("replace")

        tail = b""
        for token_id in reversed(prompt_ids):
            tail = self._pieces[token_id] + tail
            if len(tail) >= _MAX_PARTIAL_BYTES:
                break
        self._at_start = not tail
        self._utf8.decode(tail)  # A prompt given as ids may end inside a character.

    def push(self, token_id: int, *, may_stop: bool = True) -> str:
        """Gives the text that is now safe to send. Without `may_stop`, a stop string that ends here is only text."""
        if self.stopped:
            return ""
        piece = self._pieces[token_id]
        if not piece:  # A special token ends whatever stop string had begun, so its place in the text is known.
            text, self._held = self._held, ""
            return text
        if self._at_start:
            piece, self._at_start = self._pieces.opening(token_id), False
        text = self._utf8.decode(piece)
        return self._release(text, may_stop) if self._stop else text

    def finish(self) -> str:
        """Gives what was still held back. A character that was cut short becomes U+FFFD."""
        if self.stopped:
            return ""
        text = self._release(self._utf8.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _release(self, new_text: str, may_stop: bool = True) -> str:
        text = self._held + new_text
        if self._initials.isdisjoint(text):
            return text
        # The stop string that is complete first wins, so the result does not depend on how tokens divide the text.
        starts = {string: text.find(string, max(len(self._held) - len(string) + 1, 0)) for string in self._stop}
        matches = [(start + len(string), start) for string, start in starts.items() if start >= 0]
        if matches and may_stop:
            end, start = min(matches)
            self.stopped, self.stop_string, self._held = True, text[start:end], ""
            return text[:start]
        for start, character in enumerate(text):
            if character in self._initials:
                tail = text[start:]
                if any(string.startswith(tail) and string != tail for string in self._stop):
                    self._held = tail
                    return text[:start]
        self._held = ""
        return text
