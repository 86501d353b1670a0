import mailbox
from email.message import EmailMessage

from support.document_files import pdf_of, read_here
from tokenmill.rag.places import place_of


def message(subject, text, **options):
    mail = EmailMessage()
    mail["Subject"], mail["From"] = subject, "Zoë <zoe@example.com>"
    mail.set_content(text, **options)
    return mail


def place(read, words):
    start = read.text.index(words)
    return str(place_of(read.places, start, start + len(words)))


def test_the_body_is_decoded_and_read_once():
    mail = message("Größe", "The price is 40 55.")
    mail.add_alternative("<p>Цена <s>40</s> 55.", subtype="html", charset="koi8-r", cte="base64")
    read = read_here("a.eml", bytes(mail))
    assert read.text == "Subject: Größe\n\nFrom: Zoë <zoe@example.com>\n\nЦена 55."
    assert read.warning == "Left out: struck-out text."


def test_attachments_are_read_by_their_kind_and_have_places():
    inner = message("Old", "Forwarded words.")
    inner.add_attachment("item,pay\nTea,3", subtype="csv", filename="pay.csv")
    mail = message("New", "See these.")
    mail.add_attachment(pdf_of("First page", "Second page"), "application", "pdf", filename="Prüfung.pdf")
    mail.add_attachment(inner, filename="old.eml")
    mail.add_attachment(bytes(range(256)), "application", "octet-stream", filename="tool.exe")
    mail.add_attachment(b"\x89PNG", "image", "png", filename="scan.png")
    mail.add_attachment(b"Ann,3\nBob,4", "application", "octet-stream", filename="list.csv")
    read = read_here("a.eml", bytes(mail))
    assert place(read, "See these.") == 'under "New"'
    assert place(read, "Second page") == "attachment Prüfung.pdf, page 2"
    assert place(read, "Forwarded words.") == 'attachment old.eml, under "Old"'
    assert place(read, "item: Tea; pay: 3") == "attachment old.eml > pay.csv"
    for words in ("the picture scan.png", "tool.exe was left out: it is not text", "attachment list.csv: A table"):
        assert words in read.warning


def test_a_mailbox_has_a_place_for_each_message(tmp_path):
    box = mailbox.mbox(tmp_path / "a.mbox")
    for subject in ("One", "Two"):
        box.add(message(subject, f"Body of {subject}"))
    box.close()
    read = read_here("a.mbox", (tmp_path / "a.mbox").read_bytes())
    assert [place(read, f"Body of {each}") for each in ("One", "Two")] == ['under "One"', 'under "Two"']


def test_forwarding_has_a_limit():
    mail = message("First", "The innermost words.")
    for _ in range(11):
        mail, inner = message("Again", "See below."), mail
        mail.add_attachment(inner)
    read = read_here("a.eml", bytes(mail))
    assert "innermost" not in read.text
    assert "more than 10 messages deep" in read.warning


def test_a_message_that_is_cut_short_says_so():
    mail = message("New", "See this.")
    mail.add_attachment("Some words. " * 50, filename="a.txt")
    assert "cut short" in read_here("a.eml", bytes(mail)[:-200]).warning
