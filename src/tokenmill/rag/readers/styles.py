"""Applies the part of a page's own CSS that changes what it says: what is hidden, struck out, raised or lowered."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from selectolax.lexbor import LexborHTMLParser, LexborNode, SelectolaxError

from tokenmill.rag.readers.inline import Script

_COMMENT = re.compile(r"/\*.*?(?:\*/|\Z)|<!--|-->", re.DOTALL)
_DECLARATION = re.compile(
    r"(?<![\w-])(color|display|visibility|opacity|font-size|font-family|text-decoration(?:-line)?|vertical-align"
    r"|list-style(?:-type)?)\s*:\s*([^;!]*)(!?)"
)
_SCRIPTS: dict[str | None, Script] = {"sup": "super", "super": "super", "sub": "sub"}


class StyleSheet:
    def __init__(self, tree: LexborHTMLParser) -> None:
        self._declared: dict[int, dict[str, str]] = defaultdict(dict)
        sheets = (style.text() for style in tree.css("style") if style.attrs.get("media") != "print")
        # White text can be read on a background, which a style sheet in another file may set.
        self._is_on_white = not re.search("background|bgcolor|stylesheet|@import", tree.html or "", re.IGNORECASE)
        matches = []
        for selector, body in _rules("\n".join(sheets)):
            if declarations := _DECLARATION.findall(body.lower()):
                with suppress(SelectolaxError):  # Browsers skip a selector that they do not know, too.
                    matches.append((_specificity(selector), tree.css(selector), declarations))
        for node in tree.css("[style]"):
            matches.append(((1000, 0), [node], _DECLARATION.findall((node.attrs.get("style") or "").lower())))
        matches.sort(key=lambda match: match[0])
        for priority in ("", "!"):
            for _, nodes, declarations in matches:
                values = {name: value.strip() for name, value, mark in declarations if mark == priority}
                for node in nodes if values else ():
                    self._declared[node.mem_id] |= values

    def of(self, node: LexborNode) -> dict[str, str]:
        return self._declared.get(node.mem_id, {})

    def why_unseen(self, node: LexborNode) -> str | None:
        """Returns the words for a warning, if the element's text is not to be stored."""
        style = self.of(node)
        if node.tag == "nav":
            return "menus"
        if node.tag in ("html", "body"):  # Some pages hide themselves until a script has run.
            return None
        display = style.get("display", "none" if node.attrs.get("hidden", "until-found") != "until-found" else "")
        if display == "none" or style.get("visibility") == "hidden" or style.get("opacity") == "0":
            return "hidden text"
        is_white = self._is_on_white and style.get("color") in ("white", "#fff", "#ffffff")
        # On a container, these hide nothing, as its children set their own.
        if (is_white or style.get("font-size") in ("0", "0px", "0pt")) and next(node.iter(), None) is None:
            return "hidden text"
        decoration = style.get("text-decoration", "") + style.get("text-decoration-line", "")
        return "struck-out text" if node.tag in ("del", "s", "strike") or "line-through" in decoration else None

    def script(self, node: LexborNode) -> Script:
        return _SCRIPTS.get(node.tag) or _SCRIPTS.get(self.of(node).get("vertical-align"), "")

    def font(self, node: LexborNode) -> str:
        families = self.of(node).get("font-family") or (node.attrs.get("face") if node.tag == "font" else None)
        return (families or "").partition(",")[0].strip("'\" ")


def _rules(css: str) -> Iterator[tuple[str, str]]:
    """Yields each selector with its declarations. Rules inside others, as for printing or phones, are skipped."""
    depth, selectors, text = 0, "", ""
    for piece in re.split(r"([{}])", _COMMENT.sub("", css)):
        if piece == "{":
            selectors = "" if depth else text.rpartition(";")[2].strip()
            depth += 1
        elif piece == "}":
            depth = max(depth - 1, 0)
            if selectors and not selectors.startswith("@"):
                yield from ((selector, text) for selector in re.split(r",(?![^(),]*\))", selectors))
            selectors = ""
        else:
            text = piece


def _specificity(selector: str) -> tuple[int, int]:
    return selector.count("#"), sum(map(selector.count, ".[:"))
