import pytest

from support.document_files import paragraphs_of, read_here


def text_of(name, data):
    return read_here(name, data).text


def test_html_gives_what_a_browser_shows():
    page = """<html><head><title>Leave</title><style>p {color: red}</style><script>if (a < b) go()</script></head>
    <body><nav><ul><li>Home</ul></nav><h1>Days   off</h1><!-- draft -->
    <p>Staff get <b>twenty</b>-five days &amp; a
    caf&eacute;.<br>Ask first.<p>Second<pre>a\n  b</pre>
    <table><tr><th><p>Role</p><th>Days<tr><td>Cook</td><td>25</td></tr></table>"""
    assert text_of("leave.HTML", page).split("\n\n") == [
        "Leave", "Days off", "Staff get twenty-five days & a café.\nAsk first.", "Second", "a\n  b",
        "Role: Cook; Days: 25",
    ]  # fmt: skip


@pytest.mark.parametrize("menu", ["<nav><svg><path></nav>", "<header><nav>Home</header>", "</nav>"])
def test_a_menu_that_is_not_closed_does_not_hide_the_page(menu):
    assert text_of("a.html", f"<title>Leave</title>{menu}<p>Ask first.") == "Leave\n\nAsk first."


@pytest.mark.parametrize(("declared", "real"), [("iso-8859-2", "iso-8859-2"), ("latin1", "utf-8"), ("hex", "utf-8")])
def test_html_may_name_its_encoding_rightly_or_not(declared, real):
    assert text_of("a.html", f'<meta charset="{declared}"><p>śląski</p>'.encode(real)) == "śląski"


@pytest.mark.parametrize(
    ("label", "codec", "text"),
    [
        ("Shift_JIS", "cp932", "①重さは５㎏"),
        ("x-sjis", "cp932", "㈱"),
        ("ks_c_5601-1987", "cp949", "똠"),
        ("gb2312", "gb18030", "㐀"),
        ("ISO-8859-9", "cp1254", "“ğ”"),
        ("us-ascii", "cp1252", "5 €"),
        ("tis-620", "cp874", "ก…"),
        ("utf-16", "utf-8", "plain"),
    ],
)
def test_a_label_means_what_it_means_to_a_browser(label, codec, text):
    read = read_here("a.html", f'<!-- <meta charset="koi8-r"> --><meta charset="{label}"><p>{text}'.encode(codec))
    assert (read.text, read.warning) == (text, None)


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("10<sup>6</sup> H<sub>2</sub>O 1<sup>st</sup> x<sup>n<b>+1</b></sup>", ["10^6 H₂O 1st x^(n+1)"]),
        ("x<span style='vertical-align:super'>2</span>y 5 <font face=Symbol>m</font>g", ["x^(2)y 5 μg"]),
        ("<math><mn>2</mn><mfrac><mi>a</mi><mrow><mi>b</mi><mo>+</mo><mn>1</mn></mrow></mfrac></math>", ["2 a/(b+1)"]),
        ("<math><msqrt><msup><mi>x</mi><mn>2</mn></msup></msqrt></math>", ["√(x^2)"]),
        ("<ol start=3><li><p>A<ol type=i><li value=4>B</ol><li>C</ol>", ["3. A", "iv. B", "4. C"]),
        ("<ol reversed><li>A<li>B</ol>", ["2. A", "1. B"]),
        ("To <input value=Ann> <input type=checkbox checked> by <select><option>sea<option selected>air</select>",
         ["To Ann [x] by air"]),
        ("<style>.a{display:none} #b{display:block} @media print{p{display:none}}</style><p class=a id=b>A", ["A"]),
        ("<body bgcolor=black><p style='color:white'>A", ["A"]),
        ("<table><tr><th rowspan=2>Day<th colspan=2>Sum<tr><th>In<th>Out<tr><td rowspan=2>Mon<td><td>5"
         "<tr><td colspan=2>closed</table>", ["Day: Mon; Sum Out: 5", "Day: Mon; Sum In / Sum Out: closed"]),
        ("<table><tr><th>Day<th>Old<th>New<tr><td>Mon<td style='visibility:hidden'>4<td>5</table>",
         ["Day: Mon; New: 5"]),
        ("<table><tr><th>Name<td>Ann<tr><th>City<td>Oslo</table>", ["Name | Ann", "City | Oslo"]),
        ("<table><tr><td>Menu<td><h1>Leave</h1>Ask.<tr><td>A<td>B</table>", ["Menu", "Leave", "Ask.", "A", "B"]),
        ("<div>" * 1000 + "Deep", ["Deep"]),
    ],
    ids=lambda value: str(value)[:30],
)  # fmt: skip
def test_markup_keeps_its_meaning(page, expected):
    assert paragraphs_of("a.html", page) == expected


@pytest.mark.parametrize(
    ("markup", "what"),
    [
        *((f"<b {how}>old</b>", "hidden") for how in ("hidden", "class=gone", "style='color:#FFF'", "style=opacity:0")),
        *((markup, "struck-out") for markup in ("<del>old</del>", "<s>old</s>", "<b class=cut>old</b>")),
    ],
)
def test_what_is_hidden_or_struck_out_is_left_out_with_a_warning(markup, what):
    css = "/* x */ i, p > .gone { display: none } .cut { text-decoration: red line-through }"
    read = read_here("a.html", f"<style>{css}</style><p>The {markup} price")
    assert (read.text, read.warning) == ("The price", f"Left out: {what} text.")


@pytest.mark.parametrize(
    "mark", ["<sup><a href=#n>2</a></sup>", "<a href=#n><sup>2</sup></a>", "<sup><a href=#n>[2]</a></sup>"]
)
def test_the_link_to_a_footnote_is_no_exponent(mark):
    assert text_of("a.html", f"It costs 100{mark}, or <a href=x>10<sup>2</sup></a>.") == "It costs 100[2], or 10^2."


@pytest.mark.parametrize(
    ("markup", "words"),
    [
        ("<img src=prices.png>", "Left out: pictures."),
        ("<img src=prices.png alt=Prices><video></video>", "Left out: pictures, sound and video."),
        ("<iframe src=prices.html></iframe>", "Left out: embedded objects."),
        ("<link rel=StyleSheet href=a.css>", "style sheets in other files"),
    ],
)
def test_what_lies_in_other_files_is_a_warning(markup, words):
    assert words in read_here("a.html", f"<p>Text{markup}").warning


def test_decoration_is_no_warning():
    assert read_here("a.html", '<p>Text<img src=a.gif alt=""><img src=b.gif width=1>').warning is None
