"""Drafts by looking up what followed the last few tokens when they stood before, in this request or a related text."""

from collections.abc import Iterable, Sequence

from tokenmill.engine.speculation.odds import Odds

BREAK = chr(0x10FFFF)  # This is no token, so no match or guess runs from one text into the next.

_LONGEST = 16  # A longer match is no better.
# A guess starts with these chances of being right, after a match of 0, 1, 2 to 3, 4 to 7, 8 to 15 or 16 tokens.
_PRIORS = (0.0, 0.15, 0.4, 0.65, 0.8, 0.9)
# An edit interrupts a copy for a few tokens, and then the copy goes on from about where it stopped.
_PRIORS_AFTER_EDIT = (0.4, 0.7, 0.8, 0.85, 0.85, 0.9)
_LEAST_COPY = 4
_LONGEST_EDIT = 4


def as_text(tokens: Iterable[int]) -> str:
    """Makes each token one character, because str.rfind is the fastest search that Python has."""
    return "".join(map(chr, tokens))


class Lookup:
    """Scores its first guess against every new token, drafted or not, so its odds stay fresh for nothing."""

    def __init__(self, related: str = "") -> None:
        """The request's own tokens follow the `related` text, and so win where both match equally."""
        self._text, self._start = related, len(related)
        self._source: int | None = None  # The token after the match stands at this position.
        self._matched = 0
        self._usual_odds, self._odds_after_edit = Odds(_PRIORS), Odds(_PRIORS_AFTER_EDIT)
        self._odds = self._usual_odds  # These are the odds that apply to the present match.
        # The latest copy stopped at this position, this many tokens ago.
        self._copied_to, self._edited = 0, _LONGEST_EDIT

    @property
    def chance(self) -> float:
        """Gives the chance that the first guess is right."""
        return self._odds.chance(self._matched.bit_length())

    def follow(self, tokens: Sequence[int], known: int) -> None:
        """Catches up with the first `known` tokens."""
        news = as_text(tokens[len(self._text) - self._start : known])
        if len(self._text) == self._start or len(news) > 2 * _LONGEST:
            self._text, self._edited = self._text + news, _LONGEST_EDIT
            self._search()
            return
        for character in news:
            self._add(character)

    def draft(self, room: int, least_chance: float) -> list[int]:
        """Guesses up to `room` tokens, as long as the chance that all are right is at least `least_chance`."""
        text, guesses, chance = self._text, list[int](), 1.0
        while self._source is not None and len(guesses) < room:
            chance *= self._odds.chance(min(self._matched + len(guesses), _LONGEST).bit_length())
            place = self._source + len(guesses)
            if chance < least_chance or text[place : place + 1] == BREAK:
                break
            guesses.append(ord(text[place]) if place < len(text) else guesses[place - len(text)])
        return guesses

    def _add(self, character: str) -> None:
        source = self._source
        hit = source is not None and self._text[source] == character
        self._odds.record(self._matched.bit_length(), hit)
        self._text += character
        self._edited += 1
        if source is not None and hit:
            self._source, self._matched = source + 1, min(self._matched + 1, _LONGEST)
            if self._matched >= _LEAST_COPY or self._odds is self._odds_after_edit:
                self._copied_to, self._edited = source + 1, 0
        else:
            self._search()
            if self._matched < _LEAST_COPY and self._edited <= _LONGEST_EDIT:
                self._resume(character)

    def _resume(self, character: str) -> None:
        """Goes on after this token if it stands just past the copy's end, or else takes it for a replacement."""
        end = min(self._copied_to + _LONGEST_EDIT, len(self._text) - 1)
        if (place := self._text.find(character, self._copied_to, end)) >= 0:
            self._source, self._matched, self._odds = place + 1, 1, self._odds_after_edit
        elif self._edited == 1 and not self._matched:
            self._source, self._odds = self._copied_to + 1, self._odds_after_edit

    def _search(self) -> None:
        """Finds the longest ending that stood in the text before, and the latest among equals."""
        text, end = self._text, len(self._text) - 1
        self._source, self._matched, self._odds = None, 0, self._usual_odds
        while self._matched < min(_LONGEST, end):
            start = text.rfind(text[-self._matched - 1 :], 0, end)
            if start < 0:
                break
            self._matched += 1
            self._source = end = start + self._matched
