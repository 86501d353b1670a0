"""Lists the kinds of file, and chooses a file's reader."""

import io
from importlib import import_module
from pathlib import PurePath
from typing import NamedTuple
from zipfile import ZipFile

from tokenmill.rag.readers.contents import MAX_FILE_BYTES, Contents, Reading, UnreadableFileError
from tokenmill.rag.readers.structure import to_contents


class Kind(NamedTuple):
    module: str  # Its `read(data, reading)` yields blocks. It is imported only when a file needs it.
    suffixes: str
    # A file up to this size is read without a process of its own. That suits only readers that take linear time.
    max_inline_bytes: int = 0


_SOURCE = (
    ".c .h .cc .cpp .cxx .hh .hpp .cu .cuh .cs .java .kt .kts .scala .groovy .gradle .go .rs .swift .m .mm .zig .py "
    ".pyi .rb .php .pl .pm .lua .r .jl .dart .ex .exs .erl .hs .clj .fs .vb .js .mjs .cjs .jsx .ts .tsx .vue .svelte "
    ".css .scss .less .sh .bash .zsh .ps1 .bat .cmd .sql .graphql .proto .cmake .mk .tex .diff .patch"
)
_CONFIGURATION = ".yaml .yml .toml .ini .cfg .conf .config .properties .xml .xsd .jsonc .json5 .tf .hcl .nix .service"
_TEXT_NAMES = {"dockerfile", "containerfile", "makefile", "jenkinsfile", "gemfile", "readme", "license", "changelog"}
KINDS = {
    "text": Kind("plain", f".txt .text .rst .adoc .log {_SOURCE} {_CONFIGURATION}", MAX_FILE_BYTES),
    "Markdown": Kind("markdown", ".md .markdown .mdx", 2**16),
    "CSV": Kind("delimited", ".csv .tsv", 2**16),
    "JSON": Kind("records", ".jsonl .ndjson .json", 2**18),
    "HTML": Kind("html", ".html .htm .xhtml"),
    "e-mail": Kind("mail", ".eml .mbox .mht .mhtml"),
    "PDF": Kind("pdf.document", ".pdf"),
    "DOCX": Kind("office.docx", ".docx .docm .dotx"),
    "PPTX": Kind("office.pptx", ".pptx .pptm"),
    "XLSX": Kind("office.xlsx", ".xlsx .xlsm .xltx"),
    "ODS": Kind("office.ods", ".ods"),
    "XLS": Kind("office.xls", ".xls"),
    "XLSB": Kind("office.xlsb", ".xlsb"),
}
SUFFIXES = {suffix: name for name, kind in KINDS.items() for suffix in kind.suffixes.split()}

_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"  # Office's older formats start with this, and so do its encrypted files.
_KIND_BY_PART = {"word/": "DOCX", "ppt/": "PPTX", "xl/workbook.xml": "XLSX", "xl/workbook.bin": "XLSB"}


def is_known_kind(name: str) -> bool:
    return PurePath(name).suffix.lower() in SUFFIXES or PurePath(name).name.lower() in _TEXT_NAMES


def kind_of(name: str, data: bytes) -> str:
    """Goes by the first bytes where they tell, since files are misnamed, and otherwise by the suffix."""
    named = SUFFIXES.get(PurePath(name).suffix.lower(), "text")
    if data.startswith(b"%PDF-"):
        return "PDF"
    if data.startswith(b"PK\x03\x04"):
        return "ZIP"  # Its list of parts can be long, so it is left for the reader's own process to look at.
    if data.startswith(_COMPOUND_FILE):
        if named not in ("XLS", "XLSX", "XLSB"):
            raise UnreadableFileError(
                "is encrypted, or is a .doc, .ppt or .msg file. Save it as DOCX, PPTX or EML, without a password."
            )
        return "XLS"
    if data.startswith(b"{\\rtf"):
        raise UnreadableFileError("is in Rich Text Format. Save it as DOCX.")
    if named == "XLS" and b"\0" not in data[:1024]:  # Many programs export a web page or TSV under this suffix.
        return "HTML" if b"<" in data[:16] else "CSV"
    return named


def read_kind(kind: str, data: bytes, reading: Reading | None = None) -> Contents:
    reading = reading or Reading()
    try:
        if kind == "ZIP":
            kind = _kind_of_archive(data)
        reader = import_module(f"{__package__}.{KINDS[kind].module}")
        contents = to_contents(reader.read(data, reading), reading)
    except (UnreadableFileError, ImportError):
        raise
    except MemoryError:
        raise UnreadableFileError("needs too much memory to read. Split it.") from None
    except RecursionError:
        raise UnreadableFileError("nests its parts too deeply.") from None
    except Exception as error:  # On a damaged file, a parser can fail in any way.
        raise UnreadableFileError(f"is corrupt, or is not {kind}: {str(error)[:200].rstrip('.')}.") from None
    if not contents.text:
        raise UnreadableFileError(f"holds no text. {contents.warning or ''}".strip())
    return contents


def _kind_of_archive(data: bytes) -> str:
    if b"vnd.oasis.opendocument.spreadsheet" in data[:128]:
        return "ODS"
    with ZipFile(io.BytesIO(data)) as archive:
        for part, kind in _KIND_BY_PART.items():
            if any(name.startswith(part) for name in archive.namelist()):
                return kind
    raise UnreadableFileError("is a ZIP archive, but not DOCX, PPTX or a spreadsheet. Unpack or convert it.")
