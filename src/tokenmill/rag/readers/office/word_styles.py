"""Finds the properties that a paragraph or a run of Word has, whether they are its own or come from its styles."""

from xml.etree.ElementTree import Element

from tokenmill.rag.readers.office.package import is_on, value_of

Properties = dict[str, str]


class Styles:
    def __init__(self, part: Element) -> None:
        self._styles = {each.get("styleId", ""): each for each in part.iterfind("style")}
        self._resolved: dict[tuple[str, str], Properties] = {}

    def of_paragraph(self, paragraph: Element) -> Properties:
        return self._inherited(value_of(paragraph, "pPr/pStyle"), "pPr") | _properties(paragraph.find("pPr"))

    def of_run(self, own: Element | None, paragraph_style: str) -> Properties:
        """`own` is the run's `rPr` element."""
        inherited = self._inherited(paragraph_style, "rPr")
        if own is None:
            return inherited
        return inherited | self._inherited(value_of(own, "rStyle"), "rPr") | _properties(own)

    def marks_first_row(self, table: Element) -> bool:
        """Tells whether a table's style sets its first row apart."""
        style, look = self._styles.get(value_of(table, "tblPr/tblStyle")), table.find("tblPr/tblLook")
        is_used = look is None or is_on(look.get("firstRow", "1"))
        return is_used and style is not None and style.find("tblStylePr[@type='firstRow']") is not None

    def _inherited(self, style_id: str, kind: str) -> Properties:
        if (style_id, kind) not in self._resolved:
            self._resolved[style_id, kind] = {}  # This ends a circle of styles that are based on each other.
            if (style := self._styles.get(style_id)) is not None:
                base = self._inherited(value_of(style, "basedOn"), kind)
                self._resolved[style_id, kind] = base | _properties(style.find(kind))
                # Some programs name their headings as Word does, but give them no outline level.
                word, _, level = value_of(style, "name").lower().partition(" ")
                if word == "heading" and level.isdecimal():
                    self._resolved[style_id, kind]["outlineLvl"] = str(int(level) - 1)
        return self._resolved[style_id, kind]


def _properties(parent: Element | None) -> Properties:
    properties = {}
    for element in () if parent is None else (*parent, *parent.iterfind("numPr/*")):
        attribute = {"rFonts": "ascii", "shd": "fill"}.get(element.tag, "val")
        properties[element.tag] = element.get(attribute, "true")
    return properties
