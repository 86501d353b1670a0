"""Drafts from the request's own text: what followed the last few tokens when they stood there before."""

from collections.abc import Sequence

from tokenmill.engine.speculation.odds import Odds

_LONGEST = 16  # a longer match is no better
_PRIORS = (0.0, 0.1, 0.3, 0.55, 0.75, 0.9)  # by the match's bit_length: 0, 1, 2 to 3, 4 to 7, 8 to 15, 16


class Lookup:
    """Scores its first guess against every new token, drafted or not, so its odds stay fresh for nothing."""

    def __init__(self) -> None:
        self._text = ""  # a character per token, because str.rfind is the fastest search that Python has
        self._source = 0  # where the token after the match stands
        self._matched = 0
        self._odds = Odds(_PRIORS)

    @property
    def chance(self) -> float:
        """Of the first guess."""
        return self._odds.chance(self._matched.bit_length())

    def follow(self, tokens: Sequence[int], known: int) -> None:
        """Catches up with the first `known` tokens."""
        news = "".join(map(chr, tokens[len(self._text) : known]))
        if not self._text or len(news) > 2 * _LONGEST:
            self._text += news
            self._search()
            return
        for character in news:
            hit = self._matched > 0 and self._text[self._source] == character
            self._odds.record(self._matched.bit_length(), hit)
            self._text += character
            if hit and self._matched + 1 >= _LONGEST:
                self._source, self._matched = self._source + 1, _LONGEST
            else:
                self._search()

    def draft(self, room: int, least_chance: float) -> list[int]:
        """As many guesses as are all right with at least that chance."""
        text, guesses, chance = self._text, list[int](), 1.0
        while self._matched and len(guesses) < room:
            chance *= self._odds.chance(min(self._matched + len(guesses), _LONGEST).bit_length())
            if chance < least_chance:
                break
            place = self._source + len(guesses)
            guesses.append(ord(text[place]) if place < len(text) else guesses[place - len(text)])
        return guesses

    def _search(self) -> None:
        """Finds the longest ending that stood in the text before, and the latest among equals."""
        text, end, self._matched = self._text, len(self._text) - 1, 0
        while self._matched < min(_LONGEST, end):
            start = text.rfind(text[-self._matched - 1 :], 0, end)
            if start < 0:
                break
            self._matched += 1
            self._source = end = start + self._matched
