"""Counts the paragraphs of Word's lists. The file stores no numbers, though its text refers to them."""

from collections import defaultdict
from xml.etree.ElementTree import Element

from tokenmill.rag.readers.contents import Reading
from tokenmill.rag.readers.inline import numeral
from tokenmill.rag.readers.office.package import is_on, value_of

_LEVELS = 9
_STYLES = {"decimal": "1", "lowerLetter": "a", "upperLetter": "A", "lowerRoman": "i", "upperRoman": "I"}


class Numbering:
    def __init__(self, part: Element, reading: Reading) -> None:
        self._reading = reading
        self._lists = {each.get("numId"): each for each in part.iterfind("num")}
        self._definitions = {each.get("abstractNumId"): each for each in part.iterfind("abstractNum")}
        self._by_style = {value_of(each, "styleLink"): each for each in self._definitions.values()}
        # Lists that share a definition count on from each other, unless one says to start again.
        self._counts: dict[Element, dict[int, int]] = defaultdict(dict)
        self._started: set[tuple[str, int]] = set()

    def next_label(self, list_id: str, level_id: str, style_id: str) -> str:
        """Counts a paragraph, and returns what stands before it, such as "2.1" or "(b)"."""
        if (instance := self._lists.get(list_id)) is None:
            return ""
        definition = self._definitions.get(value_of(instance, "abstractNumId"))
        if linked := value_of(definition, "numStyleLink"):
            definition = self._by_style.get(linked)
        if definition is None:
            return ""
        overrides = {int(each.get("ilvl", 0)): each for each in instance.iterfind("lvlOverride")}
        found = [*definition.iterfind("lvl"), *instance.iterfind("lvlOverride/lvl")]
        levels = {int(each.get("ilvl", 0)): each for each in found}
        of_style = (number for number, each in levels.items() if style_id and value_of(each, "pStyle") == style_id)
        level = min(int(level_id) if level_id else next(of_style, 0), _LEVELS - 1)

        def start(number: int) -> int:
            return int(value_of(overrides.get(number), "startOverride", value_of(levels.get(number), "start", "0")))

        counts = self._counts[definition]
        if (list_id, level) not in self._started and value_of(overrides.get(level), "startOverride"):
            counts.pop(level, None)
        self._started.add((list_id, level))
        counts[level] = counts[level] + 1 if level in counts else start(level)
        for deeper in range(level + 1, _LEVELS):
            if level < int(value_of(levels.get(deeper), "lvlRestart", str(deeper))):
                counts.pop(deeper, None)
        if value_of(levels.get(level), "numFmt") == "bullet":
            return "-"
        label, is_legal = value_of(levels.get(level), "lvlText"), is_on(value_of(levels.get(level), "isLgl"))
        for number in range(level + 1):
            count = counts.setdefault(number, start(number))
            if f"%{number + 1}" in label:
                style = "decimal" if is_legal else value_of(levels.get(number), ".//numFmt", "decimal")
                label = label.replace(f"%{number + 1}", self._spell(count, style))
        return label

    def _spell(self, count: int, style: str) -> str:
        if style in ("none", "bullet"):
            return ""
        if style == "decimalZero":
            return f"{count:02}"
        if style not in _STYLES:
            self._reading.warn(f"List numbers in the style {style[:40]} were written as 1, 2, 3.")
        return numeral(count, _STYLES.get(style, "1"))
