import datetime
import io
import zipfile

import pptx
import pytest
import xlsxwriter
import xlwt
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

from support.document_files import paragraphs_of, read_here, saved
from tokenmill.rag.readers.contents import Reading
from tokenmill.rag.readers.kinds import read_kind
from tokenmill.rag.readers.office.number_formats import shown

DAY = datetime.date(2030, 1, 2)
COSTS = ["Sheet: Costs", "Budget", "Site: Leeds; Share: 15%; Due: 2030-01-02", "Site: Leeds; Share: 10^6"]
LEFT_OUT = "Left out: hidden columns, struck-out text, hidden or filtered rows, the hidden sheet Old."


def xlsx(formula=False):
    with xlsxwriter.Workbook(file := io.BytesIO()) as book:
        sheet, style = book.add_worksheet("Costs"), book.add_format
        sheet.merge_range(0, 0, 0, 2, "Budget")
        sheet.write_row(2, 0, ["Site", "Share", "Due", "Secret"])
        sheet.merge_range(3, 0, 4, 0, "Leeds")
        sheet.write(3, 1, 0.15, style({"num_format": "0%"}))
        sheet.write(3, 2, DAY, style({"num_format": "dd/mm/yy"}))
        sheet.write_rich_string(4, 1, "10", style({"font_script": 1}), "6")
        sheet.write(4, 2, "May", style({"font_strikeout": True}))
        sheet.write(5, 0, "York")
        sheet.set_row(5, options={"hidden": True})
        sheet.set_column(3, 3, options={"hidden": True})
        if formula:
            sheet.write_formula(6, 1, "=1+1", value="")
        book.add_worksheet("Old").hide()
    return file.getvalue()


def xls():
    book, style = xlwt.Workbook(), xlwt.easyxf
    sheet = book.add_sheet("Costs")
    sheet.write_merge(0, 0, 0, 2, "Budget")
    for column, name in enumerate(["Site", "Share", "Due", "Secret"]):
        sheet.write(2, column, name)
    sheet.write_merge(3, 4, 0, 0, "Leeds")
    sheet.write(3, 1, 0.15, style(num_format_str="0%"))
    sheet.write(3, 2, DAY, style(num_format_str="dd/mm/yy"))
    sheet.write_rich_text(4, 1, ["10", ("6", xlwt.easyfont("escapement superscript"))])
    sheet.write(4, 2, "May", style("font: struck_out on"))
    sheet.write(5, 0, "York")
    sheet.row(5).hidden = sheet.col(3).hidden = True
    book.add_sheet("Old").visibility = 1
    return saved(book)


def ods():
    def cell(text, attributes=""):
        return f"<table-cell {attributes}><p>{text}</p></table-cell>"

    rows = [
        cell("Budget", 'number-columns-spanned="3"'),
        '<table-cell number-columns-repeated="16384"/>',
        "".join(map(cell, ["Site", "Share", "Due", "Secret"])),
        cell("Leeds", 'number-rows-spanned="2"') + cell("15%") + cell("2/1", f'value-type="date" date-value="{DAY}"'),
        "<covered-table-cell/>" + cell('10<span style-name="up">6</span>') + cell("May", 'style-name="cut"'),
    ]
    styles = {"up": 'text-position="super 58%"', "cut": 'text-line-through-type="single"', "off": 'display="false"'}
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr(
            "content.xml",
            "<content><automatic-styles>"
            + "".join(f'<style name="{name}"><properties {value}/></style>' for name, value in styles.items())
            + '</automatic-styles><body><spreadsheet><table name="Costs"><table-column number-columns-repeated="3"/>'
            + '<table-column visibility="collapse"/>'
            + "".join(f"<table-row>{row}</table-row>" for row in rows)
            + f'<table-row visibility="filter">{cell("York")}</table-row></table>'
            + '<table name="Old" style-name="off"/></spreadsheet></body></content>',
        )
    return file.getvalue()


@pytest.mark.parametrize("make", [xlsx, xls, ods])
def test_a_sheet_is_read_as_it_looks(make):
    read = read_here(f"a.{make.__name__}", make())
    assert (read.text.split("\n\n"), read.warning) == (COSTS, LEFT_OUT)
    assert [(start, str(place)) for start, place in read.places] == [(0, "sheet Costs")]


def test_an_xls_sheet_keeps_its_page_header_and_its_picture_is_a_warning(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.bmp")
    book = xlwt.Workbook()
    for name in ("A", "B"):
        (sheet := book.add_sheet(name)).write(0, 0, "Text")
    sheet.header_str = b'&L&"Arial,Bold"&12R&&D&RDraft &P'
    sheet.insert_bitmap(str(tmp_path / "a.bmp"), 2, 2)
    read = read_here("a.xls", saved(book))
    assert read.text.split("\n\n") == ["Sheet: A", "Text", "Sheet: B", "R&D Draft", "Text"]
    assert read.warning == "Left out: pictures."


def test_a_formula_without_a_result_is_a_warning():
    assert "Formulas without a saved result" in read_here("a.xlsx", xlsx(formula=True)).warning


def test_a_format_that_gives_only_values_says_so():
    read = read_kind("XLSB", xlsx(), Reading())  # calamine goes by the contents, and no library writes XLSB.
    assert "Site: Leeds; Share: 0.15; Due: 2030-01-02" in read.text
    assert "Only values can be read" in read.warning


@pytest.mark.parametrize("export", ["<table><tr><th>a<th>b<tr><td>1<td>2</table>", "a\tb\n1\t2"])
def test_an_export_that_only_claims_to_be_xls_is_read(export):
    assert paragraphs_of("a.xls", export) == ["a: 1; b: 2"]


# LibreOffice shows the same, except that it leaves the sign of a red number to its colour.
@pytest.mark.parametrize(
    ("value", "code", "expected"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (0.125, "0.00", "0.13"),
        (42, "00000", "00042"),
        (1234567.891, "#,##0.00\\ [$€-407]", "1,234,567.89 €"),
        (-2.5, '"$"#,##0.00_);("$"#,##0.00)', "($2.50)"),
        (-2.5, "0.0;[Red]0.0", "-2.5"),
        (0, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$-"),
        (1234567.891, '0.0,,"M"', "1.2M"),
        (1234567.891, "0.00E+00", "1.23E+06"),
        (-2.5, "# ?/?", "-2 1/2"),
        (1234567.891, "000-000-0000", "000-123-4568"),
        (42, '[>=1000]0.0,"k";0', "42"),
        (42, ";;;", ""),
        (datetime.timedelta(hours=30, minutes=5), "[h]:mm", "30:05:00"),
        (datetime.datetime(2030, 1, 2, 9), "", "2030-01-02 09:00"),
    ],
)
def test_a_number_is_shown_in_its_format(value, code, expected):
    assert shown(value, code) == expected


@given(st.integers(-(10**13), 10**13))
def test_amounts_are_shown_as_python_formats_them(cents):
    assert shown(cents / 100, "#,##0.00") == f"{cents / 100:,.2f}"


@given(st.floats(allow_nan=False, allow_infinity=False), st.text('0#?.,%;/E+-"[]<>=$_\\ 5', max_size=12))
def test_no_format_makes_a_workbook_unreadable(value, code):
    assert isinstance(shown(value, code), str)


def test_slides_have_their_numbers_titles_lists_tables_charts_and_notes():
    deck = pptx.Presentation()
    first, hidden, third = (deck.slides.add_slide(deck.slide_layouts[layout]) for layout in (1, 5, 5))
    first.shapes.title.text, hidden.shapes.title.text, third.shapes.title.text = "Plan", "Secret", "Sales"
    hidden.element.set("show", "0")
    first.notes_slide.notes_text_frame.text = "Be brief."
    (frame := first.placeholders[1].text_frame).text = "Buy\nTest 10"
    for paragraph in frame.paragraphs:
        properties = paragraph._p.get_or_add_pPr()
        properties.append(properties.makeelement(pptx.oxml.ns.qn("a:buAutoNum"), type="alphaLcParenR"))
    for text, name, value in (("6", "baseline", "30000"), (" old", "strike", "sngStrike")):
        (run := frame.paragraphs[1].add_run()).text = text
        run.font._rPr.set(name, value)
    shares = CategoryChartData(number_format="0%")
    shares.categories = ["North", "South"]
    shares.add_series("Share", (0.2, 0.8))
    third.shapes.add_chart(XL_CHART_TYPE.PIE, 0, 4_000_000, 100, 100, shares)
    table = third.shapes.add_table(3, 3, 0, 2_000_000, 900, 900).table
    for cell, text in zip(table.iter_cells(), ["Day", "Debit", "Credit", "Mon", "", "50", "", "70", ""], strict=True):
        cell.text = text
    table.cell(1, 0).merge(table.cell(2, 0))
    third.shapes.add_group_shape().shapes.add_textbox(0, 6_000_000, 100, 100).text = "Grouped"
    third.shapes.add_textbox(-900, 0, 100, 100).text = "Parked"
    read = read_here("a.pptx", saved(deck))
    assert read.text.split("\n\n") == [
        "Plan", "a) Buy\nb) Test 10^6", "Notes: Be brief.",
        "Sales", "Day: Mon; Credit: 50", "Day: Mon; Debit: 70", "North; Share: 20%", "South; Share: 80%", "Grouped",
    ]  # fmt: skip
    assert [str(place) for _, place in read.places] == ['slide 1, under "Plan"', 'slide 3, under "Sales"']
    assert read.warning == "Left out: struck-out text, the hidden slide 2, hidden text."


def test_the_words_on_a_master_are_stored_once():
    deck = pptx.Presentation()
    for title in ("One", "Two"):
        (slide := deck.slides.add_slide(deck.slide_layouts[5])).shapes.title.text = title
    (box := slide.shapes.add_textbox(0, 0, 100, 100)).text = "Superseded"
    deck.slide_master.shapes._spTree.append(box.element)
    assert paragraphs_of("a.pptx", saved(deck)) == ["One", "Superseded", "Two"]
