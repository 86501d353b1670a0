import io
import zipfile

import docx
import pytest

from support.document_files import docx_of, paragraphs_of, raw_docx, read_here, saved


def run(text, properties=""):
    return f"<w:r><w:rPr>{properties}</w:rPr><w:t>{text}</w:t></w:r>"


def math(tag, **parts):
    inner = (part if part.startswith("<") else f"<m:r><m:t>{part}</m:t></m:r>" for part in parts.values())
    return (
        f"<m:{tag}>"
        + "".join(f"<m:{name}>{xml}</m:{name}>" for name, xml in zip(parts, inner, strict=True))
        + f"</m:{tag}>"
    )


def field(kind, data=""):
    return f'<w:r><w:fldChar w:fldCharType="{kind}">{data}</w:fldChar></w:r>'


def test_a_value_stays_with_its_column():
    data = docx_of("Größe\tzählt.", "", "你好\nthere", table=[("Day", "Debit", "Credit"), ("Mon", "", "50")])
    assert paragraphs_of("a.docx", data)[:3] == ["Größe\tzählt.", "你好\nthere", "Day: Mon; Credit: 50"]


def test_merged_cells_count_in_each_row_and_column():
    document = docx.Document()
    table = document.add_table(3, 3)
    for cell, text in zip(table._cells, ["Site", "In", "Out", "Leeds", "", "4", "", "shut", ""], strict=True):
        cell.text = text
    table.cell(1, 0).merge(table.cell(2, 0))
    table.cell(2, 1).merge(table.cell(2, 2))
    assert paragraphs_of("a.docx", saved(document)) == ["Site: Leeds; Out: 4", "Site: Leeds; In / Out: shut"]


def test_a_form_s_first_row_is_no_header():
    assert paragraphs_of("a.docx", docx_of(table=[("Name", "Ann"), ("Age", "25")])) == ["Name | Ann", "Age | 25"]


def test_a_table_s_style_may_mark_its_header():
    document = docx.Document(io.BytesIO(docx_of(table=[("Role", "Site"), ("Cook", "Leeds")])))
    document.tables[0].style = "Light Grid"
    assert paragraphs_of("a.docx", saved(document)) == ["Role: Cook; Site: Leeds"]


def test_styles_scripts_headings_and_page_headers():
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Valid until 2030"
    document.styles.add_style("Gone", 2).font.hidden = True
    document.add_heading("Parts")
    paragraph = document.add_paragraph("It lasts 10")
    paragraph.add_run("1").font.superscript = paragraph.add_run("2").font.superscript = True
    paragraph.add_run(" cycles in CO")
    paragraph.add_run("2").font.subscript = True
    paragraph.add_run(" never").font.strike = True
    paragraph.add_run(" secret", "Gone")
    paragraph.add_run(" at 5 ")
    paragraph.add_run("m").font.name = "Symbol"
    document.add_heading("Terms", 2)
    for text in ("Pay.", "Collect."):
        document.add_paragraph(text, "List Number")
    read = read_here("a.docx", saved(document))
    assert read.text.split("\n\n") == [
        "Valid until 2030", "Parts", "It lasts 10^12 cycles in CO₂ at 5 μ", "Terms", "1. Pay.", "2. Collect.",
    ]  # fmt: skip
    assert [(read.text[start:][:5], place.heading) for start, place in read.places] == [
        ("Parts", "Parts"),
        ("Terms", "Parts > Terms"),
    ]
    assert read.warning == "Left out: struck-out text, hidden text."


def test_changes_are_accepted_and_a_note_follows_its_paragraph():
    body = (
        f"<w:p>{run('The limit is ')}<w:del><w:r><w:delText>5</w:delText></w:r></w:del><w:ins>{run(9)}</w:ins>"
        '<w:r><w:footnoteReference w:id="7"/></w:r></w:p>'
        f"<w:sdt><w:sdtContent><w:p><w:moveFrom>{run('Old')}</w:moveFrom>{run('Field')}</w:p></w:sdtContent></w:sdt>"
    )
    read = read_here(
        "a.docx", raw_docx(body, footnotes=f'<w:footnote w:id="7"><w:p>{run("A note")}</w:p></w:footnote>')
    )
    assert (read.text, read.warning) == ("The limit is 9[1]\n\n[1] A note\n\nField", "Left out: tracked deletions.")


@pytest.mark.parametrize(
    ("xml", "expected"),
    [
        (math("f", num="a+b", den="2"), "(a+b)/2"),
        ("<m:r><m:t>2</m:t></m:r>" + math("f", num="1", den="2"), "2 1/2"),
        (math("f", num="1", den="2") + "<m:r><m:t>x</m:t></m:r>", "(1/2)x"),
        (math("rad", deg="", e=math("sSup", e="x", sup="2")), "√(x^2)"),
        (math("nary", sub="0", sup="n+1", e=math("d", e="x")), "∫₀^(n+1) (x)"),
    ],
)
def test_an_equation_is_written_on_one_line(xml, expected):
    assert read_here("a.docx", raw_docx(f"<w:p><m:oMath>{xml}</m:oMath></w:p>")).text == expected


@pytest.mark.parametrize(
    ("xml", "expected"),
    [
        ('<w:r><w:sym w:font="Symbol" w:char="F0A3"/><w:sym w:font="Wingdings" w:char="F0FC"/></w:r>', "≤✓"),
        (field("begin", "<w:ffData><w:checkBox><w:checked/></w:checkBox></w:ffData>") + field("end"), "[x]"),
        (field("begin") + run("IF 1") + field("separate") + run("shown") + field("end"), "shown"),
        (f"<w:sdt><w:sdtPr><w:showingPlcHdr/></w:sdtPr><w:sdtContent>{run('Click')}</w:sdtContent></w:sdt>", ""),
        (run("white", '<w:color w:val="FFFFFF"/>') + run("kept", '<w:strike w:val="0"/>'), "kept"),
        (f"<w:r><w:drawing><w:txbxContent><w:p>{run('Box')}</w:p></w:txbxContent></w:drawing></w:r>", "\n\nBox"),
    ],
)
def test_symbols_fields_and_boxes(xml, expected):
    assert read_here("a.docx", raw_docx(f"<w:p>{run('A:')}{xml}</w:p>")).text == f"A:{expected}"


def test_a_chart_and_smart_art_are_read_from_their_parts():
    graphics = '<w:graphicData><w:chart w:id="a"/></w:graphicData><w:graphicData><w:relIds w:dm="b"/></w:graphicData>'
    point = '<w:pt idx="0"><w:v>{}</w:v></w:pt>'.format
    series = f"<w:ser><w:tx><w:v>Sales</w:v></w:tx><w:cat>{point('May')}</w:cat><w:val>{point(4)}</w:val></w:ser>"
    body = f"<w:p><w:r><w:drawing>{graphics}</w:drawing></w:r></w:p>"
    file = io.BytesIO(raw_docx(body, chart=series, data=f"<w:p>{run('Step one')}</w:p>"))
    with zipfile.ZipFile(file, "a") as archive:
        links = '<all><link Id="a" Target="chart.xml"/><link Id="b" Target="/word/data.xml"/></all>'
        archive.writestr("word/_rels/document.xml.rels", links)
    assert paragraphs_of("a.docx", file.getvalue()) == ["May; Sales: 4", "Step one"]


def test_lists_count_as_word_does():
    levels = "".join(
        f'<w:lvl w:ilvl="{level}"><w:start w:val="1"/><w:numFmt w:val="{style}"/><w:lvlText w:val="{text}"/></w:lvl>'
        for level, (style, text) in enumerate([("decimal", "%1."), ("decimal", "%1.%2"), ("lowerRoman", "(%3)")])
    )
    restart = '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="7"/></w:lvlOverride>'
    numbering = f'<w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>' + "".join(
        f'<w:num w:numId="{number}"><w:abstractNumId w:val="0"/>{override}</w:num>'
        for number, override in ((1, ""), (2, restart))
    )
    body = "".join(
        f'<w:p><w:pPr><w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="{number}"/></w:numPr></w:pPr>{run("x")}</w:p>'
        for number, level in ((1, 0), (1, 1), (1, 2), (1, 2), (1, 0), (1, 1), (2, 0), (2, 0), (0, 0))
    )
    labels = [text.removesuffix("x").strip() for text in paragraphs_of("a.docx", raw_docx(body, numbering=numbering))]
    assert labels == ["1.", "1.1", "(i)", "(ii)", "2.", "2.1", "7.", "8.", ""]
