"""Parses Inferflow's ini files. `configparser` would differ on repeated sections, indented lines and `:`."""

from dataclasses import dataclass, field
from pathlib import Path

from tokenmill.config.encodings import BYTE_ORDER_MARK, decode_text, with_unix_line_ends
from tokenmill.config.inferflow.problems import Place, Problems
from tokenmill.errors import SettingsError, quoted

MAX_FILE_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Entry:
    value: str  # Its macros are not expanded yet.
    place: Place


@dataclass(frozen=True)
class Section:
    name: str  # The name keeps the case in which it was written.
    place: Place
    entries: dict[str, Entry] = field(default_factory=dict)  # The keys are in lower case.


@dataclass(frozen=True)
class IniFile:
    path: Path
    sections: dict[str, Section]  # The keys are the sections' names in lower case.

    def section(self, name: str) -> Section:
        """Returns the section of that name, or an empty one if the file has none."""
        return self.sections.get(name.lower()) or Section(name, Place(self.path, 0, f"[{name}]"))


def read_ini(path: Path, problems: Problems) -> IniFile:
    ini = IniFile(path, {})
    sections: list[Section] = []
    for number, raw_line in enumerate(_read_text(path).split("\n"), start=1):
        line = raw_line.lstrip(BYTE_ORDER_MARK).strip()
        if not line or line[0] in ";#":
            continue
        place = Place(path, number)
        if line[0] == "[":
            sections.append(_section(line, place, problems))
        else:
            _add_entry(sections[-1] if sections else None, line, place, problems)
    for section in sections:
        earlier = ini.sections.get(section.name.lower())
        if earlier and earlier.entries and section.entries:
            problems.warn(section.place, f"replaces the whole section of that name on line {earlier.place.line}.")
        if section.entries or not earlier:
            ini.sections[section.name.lower()] = section
    return ini


def _section(line: str, place: Place, problems: Problems) -> Section:
    name, bracket, _ = line[1:].partition("]")
    if not bracket:
        problems.error(place, f"the section name in {quoted(line)} needs a closing ].")
    return Section(name.strip(), place._replace(label=f"[{name.strip()[:100]}]"))


def _add_entry(section: Section | None, line: str, place: Place, problems: Problems) -> None:
    key, equals, value = (part.strip() for part in line.partition("="))
    if not equals or not key:
        problems.error(place, f"expected 'key = value', '[section]' or a comment after ; or #, not {quoted(line)}.")
    elif section is None:
        problems.warn(place, f"{quoted(key)} comes before any [section] and is ignored.")
    else:
        section.entries[key.lower()] = Entry(value, place._replace(label=f"{section.place.label} {key[:100]}"))


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise SettingsError(f"{path} is larger than {MAX_FILE_BYTES // 2**20} MiB, the limit for an ini file.")
    # Bytes of a legacy code page are harmless in a comment, so they are refused only when a value is read.
    return with_unix_line_ends(decode_text(data, errors="replace"))
