"""Asks PDFium for the words, lines and form fields that a person sees on a page."""

import ctypes
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pypdfium2 as pdfium
import pypdfium2.raw as raw

from tokenmill.rag.readers.contents import Reading
from tokenmill.rag.readers.inline import checkbox, in_font
from tokenmill.rag.readers.pdf.words import Rule, Word

Box = tuple[float, float, float, float]  # These are the lowest x and y, and the highest x and y.

_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_HYPHENS = (0x02, 0xAD, 0xFFFE)  # PDFium reports a hyphen at the end of a line as one of these.
_BOLD = re.compile(r"bold|black|demi|cmbx|-medi\b", re.IGNORECASE)
# These are the fonts and signs of equations, whose limits, roots and matrices have no place in a line of text.
_MATH_FONT = re.compile(r"math|cmex|cmmi|txex|txmi|mt-?extra", re.IGNORECASE)
_MATH_SIGN = re.compile("[∏∑√∫-∳\u239b-\u23b3\U0001d400-\U0001d7ff]")
_MAX_PIXELS = 2**22
_MIN_CONTRAST = 12  # This is out of 255. Fainter text cannot be read.
_MAX_SEGMENTS = 2000  # A path with more is a drawing, not the rules of a table.


class _Font(NamedTuple):
    name: str
    size: float
    turns: int  # This counts quarter turns of the baseline, and is -1 for a slanted one.
    is_embedded: bool
    is_invisible: bool


class _Drawn(NamedTuple):
    """Is a word in the PDF's own coordinates."""

    text: str
    box: Box
    origin: tuple[float, float]
    font: _Font
    follows_space: bool
    follows_space_glyph: bool


class Page:
    def __init__(self, page: pdfium.PdfPage, reading: Reading) -> None:
        self._page, self._reading = page, reading
        self.horizontals: list[Rule] = []
        self.verticals: list[Rule] = []
        self.picture_share = 0.0  # This is how much of the page its pictures cover.
        self.has_drawings = False
        page.set_rotation(0)
        drawn = list(_drawn_words(page.get_textpage(), reading))
        # A table may be printed sideways, so the page is turned the way that most of its text runs.
        turns = Counter(each.font.turns for each in drawn if each.font.turns >= 0)
        self._turns = max(turns, key=turns.__getitem__, default=0)
        self._find_graphics()
        drawn = self._visible(drawn)
        self.has_math = any(_MATH_SIGN.search(each.text) or _MATH_FONT.search(each.font.name) for each in drawn)
        self.words = [self._word(each, order) for order, each in enumerate(drawn) if each.font.turns == self._turns]
        others = (each for each in drawn if each.font.turns != self._turns)
        self.turned_text = "".join(" " * each.follows_space + each.text for each in others).strip()
        self.fields: list[tuple[str, Word]] = []  # Each has a name, which may be empty, and a value.
        self._read_annotations()

    def _upright(self, x: float, y: float) -> tuple[float, float]:
        return ((x, -y), (y, x), (-x, y), (-y, -x))[self._turns]

    def _upright_box(self, box: Box) -> Box:
        (x0, y0), (x1, y1) = self._upright(*box[:2]), self._upright(*box[2:])
        return min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)

    def _word(self, drawn: _Drawn, order: int) -> Word:
        left, _, right, _ = self._upright_box(drawn.box)
        baseline, is_bold = self._upright(*drawn.origin)[1], bool(_BOLD.search(drawn.font.name))
        spaces = drawn.follows_space, drawn.follows_space_glyph
        return Word(drawn.text, left, right, baseline, drawn.font.size, *spaces, is_bold, order)

    def _visible(self, drawn: list[_Drawn]) -> list[_Drawn]:
        """Empties the words that leave no mark, whatever hides them: their colour, a layer or a box on top."""
        if self.picture_share > 0.5 and all(each.font.is_invisible for each in drawn):
            if drawn:
                self._reading.warn("Its text was recognised from a scan, and may have mistakes.")
            return drawn
        kept: list[_Drawn] = []
        for each in drawn:
            # Where this machine lacks a font, nothing is drawn, though a reader's machine would show the word.
            may_lack_font = not each.font.is_embedded and not each.text.isascii() and not each.font.is_invisible
            is_word = any(map(str.isalnum, each.text))
            # A sign or a decimal point is too small to measure, and is seen if what it follows is.
            if may_lack_font or (not is_word and kept and kept[-1].text) or self._has_ink(each):
                kept.append(each)
            else:
                kept.append(each._replace(text=""))
                if is_word:
                    self._reading.leave_out("hidden text")
        return kept

    @cached_property
    def _picture(self) -> tuple[Any, float, Box]:
        width, height = self._page.get_size()
        scale = min(1.0, math.sqrt(_MAX_PIXELS / (width * height)))
        bitmap = self._page.render(scale, grayscale=True, may_draw_forms=False)
        return np.array(bitmap.to_numpy()), scale, self._page.get_bbox()

    def _has_ink(self, drawn: _Drawn) -> bool:
        pixels, scale, (page_left, _, _, page_top) = self._picture
        left, bottom, right, top = drawn.box
        if drawn.font.turns == 0 and any(map(str.isalnum, drawn.text)):
            # The font's own box reaches into the lines above and below, and past the edge of a black bar.
            bottom, top = drawn.origin[1], drawn.origin[1] + 0.6 * drawn.font.size
            inset = min(1.0, (right - left) / 8)
            left, right = left + inset, right - inset
        edges = (page_top - top, page_top - bottom, left - page_left, right - page_left)
        y0, y1, x0, x1 = (max(int(edge * scale + extra), 0) for edge, extra in zip(edges, (0, 1, 0, 1), strict=True))
        area = pixels[y0:y1, x0:x1]
        if 0 < area.size < 8:  # A few pixels may all be ink.
            return bool(area.min() < 255 - _MIN_CONTRAST)
        return bool(area.size) and bool(area.max() - area.min() >= _MIN_CONTRAST)

    def _find_graphics(self) -> None:
        width, height = self._page.get_size()
        matrices = [pdfium.PdfMatrix()]  # These lead from each level of nested forms to the page.
        for each in self._page.get_objects():
            if each.type == raw.FPDF_PAGEOBJ_TEXT:
                continue
            matrix = each.get_matrix().multiply(matrices[each.level])
            if each.type == raw.FPDF_PAGEOBJ_FORM:
                matrices[each.level + 1 :] = [matrix]
            elif each.type == raw.FPDF_PAGEOBJ_IMAGE:
                self.picture_share += abs(matrix.a * matrix.d - matrix.b * matrix.c) / (width * height)
            elif each.type == raw.FPDF_PAGEOBJ_PATH:
                self.has_drawings = True
                self._add_rules(each, matrix)

    def _add_rules(self, path: Any, matrix: pdfium.PdfMatrix) -> None:
        """A rule is either a stroke or a thin filled box."""
        fill, is_stroked, x, y = ctypes.c_int(), ctypes.c_int(), ctypes.c_float(), ctypes.c_float()
        raw.FPDFPath_GetDrawMode(path, fill, is_stroked)
        count = raw.FPDFPath_CountSegments(path)
        figures: list[list[tuple[float, float]]] = []
        for index in range(count if count <= _MAX_SEGMENTS else 0):
            segment = raw.FPDFPath_GetPathSegment(path, index)
            raw.FPDFPathSegment_GetPoint(segment, x, y)
            if not figures or raw.FPDFPathSegment_GetType(segment) != raw.FPDF_SEGMENT_LINETO:
                figures.append([])
            figures[-1].append(self._upright(*matrix.on_point(x.value, y.value)))
        for points in figures:
            for shape in pairwise(points) if is_stroked.value else [points]:
                xs, ys = zip(*shape, strict=True)
                width, height = max(xs) - min(xs), max(ys) - min(ys)
                if height <= 2.5 < width:
                    self.horizontals.append(Rule(min(ys) + height / 2, min(xs), max(xs)))
                elif width <= 2.5 < height:
                    self.verticals.append(Rule(min(xs) + width / 2, min(ys), max(ys)))

    def _read_annotations(self) -> None:
        for index in range(raw.FPDFPage_GetAnnotCount(self._page)):
            annotation = raw.FPDFPage_GetAnnot(self._page, index)
            try:
                if not raw.FPDFAnnot_GetFlags(annotation) & (raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW):
                    self._read_annotation(annotation)
            finally:
                raw.FPDFPage_CloseAnnot(annotation)

    def _read_annotation(self, annotation: Any) -> None:
        kind, rect, name, value = raw.FPDFAnnot_GetSubtype(annotation), raw.FS_RECTF(), "", ""
        raw.FPDFAnnot_GetRect(annotation, rect)
        if kind == raw.FPDF_ANNOT_STRIKEOUT:
            self._strike_out(annotation, (rect.left, rect.bottom, rect.right, rect.top))
        elif kind == raw.FPDF_ANNOT_WIDGET:
            name, value = _field(self._page.formenv, annotation)
        elif kind == raw.FPDF_ANNOT_FREETEXT:  # People fill in a form that has no fields with these.
            value = _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
        elif kind not in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP, raw.FPDF_ANNOT_HIGHLIGHT):
            self._reading.leave_out("comments and stamps")
        if value := " ".join(value.split()):
            left, top, right, bottom = self._upright_box((rect.left, rect.bottom, rect.right, rect.top))
            self.fields.append((name, Word(value, left, right, (top + bottom) / 2, max(bottom - top, 1))))

    def _strike_out(self, annotation: Any, whole: Box) -> None:
        boxes, quad = [], raw.FS_QUADPOINTSF()
        for index in range(raw.FPDFAnnot_CountAttachmentPoints(annotation)):
            raw.FPDFAnnot_GetAttachmentPoints(annotation, index, quad)
            xs, ys = (quad.x1, quad.x2, quad.x3, quad.x4), (quad.y1, quad.y2, quad.y3, quad.y4)
            boxes.append((min(xs), min(ys), max(xs), max(ys)))
        for left, top, right, bottom in map(self._upright_box, boxes or [whole]):
            for word in self.words:
                if left < word.centre < right and top < word.middle < bottom:
                    word.text = ""
            self._reading.leave_out("struck-out text")


def _drawn_words(text_page: pdfium.PdfTextPage, reading: Reading) -> Iterator[_Drawn]:
    handle, rect, x, y = text_page.raw, raw.FS_RECTF(), ctypes.c_double(), ctypes.c_double()
    codes: list[int] = []
    box, origin, font = (0.0, 0.0, 0.0, 0.0), (0.0, 0.0), _Font("", 1, 0, False, False)
    last_object, is_after_space, is_after_glyph, spaces = None, True, False, (True, False)

    def finish() -> _Drawn:
        text = "".join(map(chr, codes)).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        text = in_font(text.translate(_LIGATURES), font.name, reading, only_private=True)
        return _Drawn(text, box, origin, font, *spaces)

    for index in range(text_page.count_chars()):
        code = raw.FPDFText_GetUnicode(handle, index)
        if code in (0x09, 0x0A, 0x0D, 0x20, 0xA0):
            is_after_space = True
            is_after_glyph |= not raw.FPDFText_IsGenerated(handle, index)
            continue
        if code in _HYPHENS:
            code = ord("-")
        elif code < 0x20 or code > 0x10FFFF or raw.FPDFText_HasUnicodeMapError(handle, index):
            reading.warn("A font does not say which characters it draws, so some may be wrong.")
            code = code if 0x20 <= code <= 0x10FFFF else 0xFFFD
        raw.FPDFText_GetLooseCharBox(handle, index, rect)
        left, bottom, right, top = rect.left, rect.bottom, rect.right, rect.top
        text_object = raw.FPDFText_GetTextObject(handle, index)
        is_same_object = bytes(text_object) == last_object
        distance = max(left - box[2], box[0] - right, bottom - box[3], box[1] - top)
        if codes and is_same_object and not is_after_space and distance < font.size / 2:
            codes.append(code)
            box = min(box[0], left), min(box[1], bottom), max(box[2], right), max(box[3], top)
            continue
        if codes:
            yield finish()
        if not is_same_object:
            font, last_object = _font(handle, index, text_object), bytes(text_object)
        raw.FPDFText_GetCharOrigin(handle, index, x, y)
        codes, box, origin = [code], (left, bottom, right, top), (x.value, y.value)
        spaces, is_after_space, is_after_glyph = (is_after_space, is_after_glyph), False, False
    if codes:
        yield finish()


def _font(handle: Any, index: int, text_object: Any) -> _Font:
    matrix, name = raw.FS_MATRIX(), ctypes.create_string_buffer(256)
    raw.FPDFText_GetMatrix(handle, index, matrix)
    raw.FPDFText_GetFontInfo(handle, index, name, len(name), None)
    size = raw.FPDFText_GetFontSize(handle, index)
    turns = math.atan2(matrix.b * size, matrix.a * size) / (math.pi / 2)
    return _Font(
        name.value.decode(errors="replace"),
        max(abs(size) * math.hypot(matrix.c, matrix.d), 0.1),
        round(turns) % 4 if abs(turns - round(turns)) < 0.1 else -1,
        raw.FPDFFont_GetIsEmbedded(raw.FPDFTextObj_GetFont(text_object)) == 1,
        raw.FPDFTextObj_GetTextRenderMode(text_object) == raw.FPDF_TEXTRENDERMODE_INVISIBLE,
    )


def _field(form: Any, widget: Any) -> tuple[str, str]:
    """Returns a field's name for people, and what it shows."""
    kind = raw.FPDFAnnot_GetFormFieldType(form, widget) if form else -1
    if kind < 0:  # Tools that merge files often drop the list of fields, and leave their values on the pages.
        return "", _string(raw.FPDFAnnot_GetStringValue, widget, b"V")
    name = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, widget)
    name = name or _string(raw.FPDFAnnot_GetFormFieldName, form, widget).rpartition(".")[2]
    if kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
        return name, checkbox(raw.FPDFAnnot_IsChecked(form, widget))
    if kind in (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX):
        options = range(raw.FPDFAnnot_GetOptionCount(form, widget))
        if chosen := [index for index in options if raw.FPDFAnnot_IsOptionSelected(form, widget, index)]:
            return name, ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, widget, index) for index in chosen)
    is_password = raw.FPDFAnnot_GetFormFieldFlags(form, widget) & raw.FPDF_FORMFLAG_TEXT_PASSWORD
    return name, "" if is_password else _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)


def _string(function: Callable[..., int], *arguments: Any) -> str:
    """Calls one of PDFium's functions that first tell the size of a UTF-16 string, and then fill a buffer."""
    buffer = ctypes.create_string_buffer(function(*arguments, None, 0))
    function(*arguments, ctypes.cast(buffer, ctypes.POINTER(ctypes.c_ushort)), len(buffer))
    return buffer.raw.decode("utf-16-le", "replace").rstrip("\0")
