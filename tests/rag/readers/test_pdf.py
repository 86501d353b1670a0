import io

import pypdf
import pytest
from pypdf.annotations import FreeText, Highlight, Text
from pypdf.generic import ArrayObject, FloatObject, NameObject
from reportlab.lib.styles import getSampleStyleSheet
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import Paragraph, SimpleDocTemplate, Table

from support.document_files import encrypted, paragraphs_of, pdf_of, read_here
from tokenmill.rag.readers import UnreadableFileError

LEDGER = [["Day", "Item", "Debit", "Credit"], ["Mon", "Refund of a\nbroken chair", "", "50"], ["Tue", "Tea", "70", ""]]
GRID = [("GRID", (0, 0), (-1, -1), 0.5, "black")]


def flowed(*parts):
    style = getSampleStyleSheet()["Normal"]
    SimpleDocTemplate(file := io.BytesIO()).build([Paragraph(p, style) if isinstance(p, str) else p for p in parts])
    return file.getvalue()


def drawn(draw=lambda canvas: None, lines=()):
    canvas = Canvas(file := io.BytesIO())
    for number, line in enumerate(lines):
        canvas.drawString(70, 700 - 14 * number, line)
    draw(canvas)
    canvas.showPage()
    canvas.save()
    return file.getvalue()


def test_a_pdf_that_opens_without_a_password_is_read_and_others_say_why():
    pdf = drawn(lines=["Open"])
    assert read_here("a.pdf", encrypted(pdf, "")).text == "Open"
    for data, cause in ((encrypted(pdf, "secret"), "encrypted"), (pdf_of(None), "scan"), (pdf[:300], "corrupt")):
        with pytest.raises(UnreadableFileError, match=cause):
            read_here("a.pdf", data)


def test_scripts_and_symbols_survive():
    markup = "10<super>6</super> cycles in H<sub>2</sub>O at 10<super>-3</super> bar, ≤ 5.0 <u>mm</u> - or so."
    read = read_here("a.pdf", flowed(markup))
    assert (read.text, read.warning) == ("10^6 cycles in H₂O at 10^-3 bar, ≤ 5.0 mm - or so.", None)


def test_struck_out_and_white_words_are_left_out():
    read = read_here("a.pdf", flowed("It is <strike>40 or more</strike> 55 <font color=white>secret</font> euros."))
    assert (read.text, read.warning) == ("It is 55 euros.", "Left out: hidden text, struck-out text.")


def test_words_under_a_bar_or_off_the_page_are_left_out_and_white_on_black_is_not():
    def draw(canvas):
        canvas.rect(60, 682, 200, 14, fill=1)
        canvas.drawString(-300, 600, "Outside")
        canvas.rect(60, 495, 200, 20, fill=1)
        canvas.setFillGray(1)
        canvas.drawString(70, 500, "Light")

    assert read_here("a.pdf", drawn(draw, ["Seen", "Covered"])).text.split() == ["Seen", "Light"]


def test_a_fraction_is_joined():
    def draw(canvas):
        for x, y, text in ((70, 700, "Add 2"), (103, 706, "1"), (103, 692, "2"), (115, 700, "litre.")):
            canvas.drawString(x, y, text)
        canvas.line(102, 703.5, 111, 703.5)

    assert read_here("a.pdf", drawn(draw)).text == "Add 2 1/2 litre."


@pytest.mark.parametrize("equation", [r"$\sum_{i=1}^{n} x_i$", r"$\dfrac{a+b}{c}$", r"$\sqrt{a+b}$"])
def test_an_equation_is_a_warning_that_names_its_page(equation):
    assert "lost their shape on these pages: 2." in read_here("a.pdf", pdf_of("Words", equation)).warning


@pytest.mark.parametrize(
    "style",
    [GRID, [], [("ALIGN", (2, 1), (-1, -1), "RIGHT")], [("LINEBELOW", (0, 0), (-1, 0), 1, "black")]],
    ids=["grid", "bare", "right", "underlined"],
)
@pytest.mark.parametrize("alignment", ["TOP", "MIDDLE"])
def test_a_value_stays_with_its_column(style, alignment):
    table = Table(LEDGER, colWidths=90, style=[*style, ("VALIGN", (0, 0), (-1, -1), alignment)])
    assert paragraphs_of("a.pdf", flowed("Before", table)) == [
        "Before",
        "Day: Mon; Item: Refund of a broken chair; Credit: 50",
        "Day: Tue; Item: Tea; Debit: 70",
    ]


@pytest.mark.parametrize("style", [GRID, [("LINEBELOW", (1, 1), (1, 1), 1, "black")]], ids=["grid", "sum"])
def test_the_rules_of_a_table_are_no_equation(style):
    assert (
        read_here("a.pdf", flowed(Table([["Item", "Cost"], ["Tea", "70"], ["Sum", "70"]], style=style))).warning is None
    )


def test_a_statement_with_lines_only_between_its_columns_has_a_row_for_each_entry():
    rows = [["Day", "Debit", "Credit"], ["Mon", "", "50"], ["Tue", "70", ""], ["Wed", "", "5"]]
    lines = [("BOX", (0, 0), (-1, -1)), ("LINEAFTER", (0, 0), (-1, -1)), ("LINEBELOW", (0, 0), (-1, 0))]
    pdf = flowed(Table(rows, style=[(*line, 1, "black") for line in lines]))
    assert paragraphs_of("a.pdf", pdf) == ["Day: Mon; Credit: 50", "Day: Tue; Debit: 70", "Day: Wed; Credit: 5"]


def test_a_letterhead_above_a_table_is_not_its_header():
    rows = [
        ["Norvale Bank", "", "", "Statement"],
        ["Day", "Item", "Out", "In"],
        ["Mon", "Tea", "4 kg", ""],
        ["", "Nuts", "", "5 kg"],
    ]
    tight = [(side, (0, 0), (-1, -1), 0) for side in ("TOPPADDING", "BOTTOMPADDING")]
    assert paragraphs_of("a.pdf", flowed(Table(rows, colWidths=90, style=tight))) == [
        "Norvale Bank Statement",
        "Day: Mon; Item: Tea; Out: 4 kg",
        "Item: Nuts; In: 5 kg",
    ]


def test_a_merged_cell_and_a_header_reach_the_rows_below_them():
    rows = [["Site", "In", "Out"], ["Leeds", "1", ""], ["", "", "2"], *(["York", "", "3"] for _ in range(50))]
    read = read_here("a.pdf", flowed(Table(rows, style=[*GRID, ("SPAN", (0, 1), (0, 2))])))
    texts = [text for text in read.text.split("\n\n") if text.startswith("Site")]
    assert texts == ["Site: Leeds; In: 1", "Site: Leeds; Out: 2", *["Site: York; Out: 3"] * 50]
    assert [place.pages for _, place in read.places] == [(1,), (2,)]
    assert "continue the one on the page before" in read.warning


def test_a_sideways_table_is_read():
    def draw(canvas):
        canvas.rotate(90)
        table = Table([["Day", "Debit", "Credit"], ["Mon", "", "50"], ["Tue", "70", ""]], style=GRID)
        table.wrapOn(canvas, 400, 400)
        table.drawOn(canvas, 100, -300)

    assert paragraphs_of("a.pdf", drawn(draw)) == ["Day: Mon; Credit: 50", "Day: Tue; Debit: 70"]


def test_two_columns_of_prose_are_no_table():
    lines = [f"This is line {number} of a long story that goes on" for number in range(8)]

    def draw(canvas):
        for number, line in enumerate(lines):
            canvas.drawString(40 + 270 * (number // 4), 700 - 14 * (number % 4), line)

    assert read_here("a.pdf", drawn(draw)).text.split("\n") == lines


def test_a_filled_form_has_its_values_beside_their_labels():
    def draw(canvas):
        form = canvas.acroForm
        form.textfield(name="Text1", value="Norvale Tools", x=130, y=696, height=14, fontSize=9)
        form.choice(name="Text2", value="s", options=[("Air", "a"), ("Sea", "s")], x=130, y=668, height=14)
        form.checkbox(name="Check1", checked=True, x=50, y=640, size=12)
        form.checkbox(name="Check2", x=50, y=612, size=12)
        form.textfield(name="f9", tooltip="Remarks", value="Ring first", x=70, y=500)
        form.textfield(name="Unseen", value="secret", x=70, y=400, annotationFlags="hidden")

    text = read_here("a.pdf", drawn(draw, ["Supplier:", "", "Send by:", "", "Urgent", "", "Insured"])).text
    expected = ["Supplier: Norvale Tools", "Send by: Sea", "[x] Urgent", "[ ] Insured", "Remarks: Ring first"]
    assert list(filter(None, text.split("\n"))) == expected


def test_what_a_viewer_adds_is_applied_or_named():
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(drawn(lines=["Name:", "Old rule", "New rule"])))
    corners = ArrayObject(map(FloatObject, (68, 696, 130, 696, 68, 684, 130, 684)))
    stroke = Highlight(rect=(68, 684, 130, 696), quad_points=corners)
    stroke[NameObject("/Subtype")] = NameObject("/StrikeOut")
    for each in (stroke, FreeText(text="Ann", rect=(110, 698, 160, 712)), Text(text="Why?", rect=(9, 9, 30, 30))):
        writer.add_annotation(0, each)
    writer.write(file := io.BytesIO())
    read = read_here("a.pdf", file.getvalue())
    assert read.text.split() == ["Name:", "Ann", "New", "rule"]
    assert read.warning == "Left out: struck-out text, comments and stamps."


def test_a_split_word_is_joined_and_a_compound_keeps_its_hyphen():
    lines = ["Yearly main-", "tenance of XK-4471-", "B is a well-", "known job, as is well known."]
    assert read_here("a.pdf", drawn(lines=lines)).text == (
        "Yearly maintenance of XK-4471-B is a well-known job, as is well known."
    )
