"""Reads and checks spec files, whose format docs/reference/spec-files.md describes."""

import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from tokenmill.config.encodings import decode_text, with_unix_line_ends
from tokenmill.errors import ModelError
from tokenmill.spec import formula
from tokenmill.spec.kinds import FIELDS, expectation, unknown
from tokenmill.spec.schema import ROLES

FORMAT_VERSION = 1
MAX_BYTES = 1 << 20
CONVENTIONS = ("hf", "gguf")

_FAMILIES = Path(__file__).parent / "families"
TOWERS = Path(__file__).parent / "towers"
_ARCHITECTURES = re.compile(r"^\[(hf|gguf)\]\narchitectures = \[(.*)\]", re.MULTILINE)
_NAME_LISTS = ("prefixes", "mtp_prefixes", "transposed", "ignored")
_ANY_VALUE = {"any": True}  # Under `only`, this lifts a restriction of the family that is extended.


@dataclass(frozen=True)
class Rules:
    """What a spec file, with those that it extends, says about checkpoints of one convention."""

    blocks: Mapping[str, Any] = field(default_factory=dict)
    only: Mapping[str, Any] = field(default_factory=dict)  # config keys that must be absent or have the given value
    roles: Mapping[str, str | list[str]] = field(default_factory=dict)
    name_lists: Mapping[str, list[str]] = field(default_factory=dict)  # the other fields of TensorNames


@cache
def known_architectures(convention: str, folder: Path = _FAMILIES) -> dict[str, Path]:
    """Found by a pattern, since parsing every family's file would slow each launch."""
    return {
        name: file
        for file in sorted(folder.glob("*.toml"))
        for section, names in _ARCHITECTURES.findall(file.read_text(encoding="utf-8"))
        if section == convention
        for name in re.findall(r'"(.+?)"', names)
    }


def read_spec_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ModelError(f"{path} is larger than {MAX_BYTES:,} bytes, so it is no spec. Check the path.")
        text = decode_text(data)
    except OSError as error:
        raise ModelError(f"The spec {path} cannot be read: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise ModelError(f"The spec {path} is not UTF-8 text. Save it as UTF-8.") from error
    return with_unix_line_ends(text)


def read_rules(path: Path, convention: str) -> Rules:
    try:
        document = tomllib.loads(read_spec_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"The spec {path} is not valid TOML: {error}.") from error
    folder = TOWERS if path.parent == TOWERS else _FAMILIES
    if faults := list(_faults(document, folder)):
        raise unusable(path, faults)
    base = read_rules(folder / f"{document['extends']}.toml", convention) if "extends" in document else Rules()
    section = document.get(convention, {})
    names = dict(section.get("tensors", {}))
    return Rules(
        {**base.blocks, **document.get("blocks", {}), **section.get("blocks", {})},
        {key: value for key, value in {**base.only, **section.get("only", {})}.items() if value != _ANY_VALUE},
        {**base.roles, **names.pop("roles", {})},
        {**base.name_lists, **names},
    )


def family_rules(family: str, convention: str) -> Rules:
    return read_rules(_FAMILIES / f"{family}.toml", convention)


def unusable(path: Path, faults: list[str]) -> ModelError:
    return ModelError(f"The spec {path} cannot be used: {'; '.join(faults)}.")


def _faults(document: dict[str, Any], folder: Path) -> Iterator[str]:
    version = document.get("version")
    if type(version) is not int or version != FORMAT_VERSION:
        yield f"it must begin with version = {FORMAT_VERSION}, the format that this release reads"
        return
    yield from _table_faults("", document, ("version", "extends", "blocks", *CONVENTIONS))
    if "extends" in document and document["extends"] not in (families := [f.stem for f in folder.glob("*.toml")]):
        yield unknown(str(document["extends"]), sorted(families), "extends = ")
    yield from _block_faults("blocks.", document.get("blocks", {}))
    for convention in CONVENTIONS:
        section = document.get(convention, {})
        yield from _table_faults(f"{convention}.", section, ("architectures", "blocks", "only", "tensors"))
        if isinstance(section, dict):
            yield from _block_faults(f"{convention}.blocks.", section.get("blocks", {}))
            yield from _table_faults(f"{convention}.only.", section.get("only", {}), None)
            yield from _name_faults(f"{convention}.tensors.", section.get("tensors", {}))


def _table_faults(place: str, table: Any, accepted: Collection[str] | None) -> Iterator[str]:
    if not isinstance(table, dict):
        yield f"{place[:-1]} must be a table"
    elif accepted:
        yield from (unknown(key, accepted, place) for key in table if key not in accepted)


def _block_faults(place: str, blocks: Any) -> Iterator[str]:
    yield from _table_faults(place, blocks, FIELDS)
    for name in FIELDS if isinstance(blocks, dict) else ():
        if name in blocks and (fault := _rule_fault(name, blocks[name])):
            yield f"{place}{name} {fault}"


def _rule_fault(block: str, rule: Any) -> str | None:
    match rule:
        case {"formula": str(text), **others} if not others:
            try:
                formula.parse(text)
            except formula.FormulaError as error:
                return f"has a formula that cannot be read: {error}"
            return None
        case {"key": keys, **others} if keys and _is_text(keys) and others.keys() <= {"default", "aliases"}:
            if not isinstance(others.get("aliases", {}), dict):
                return "must have a table as its aliases"
            return _rule_fault(block, others["default"]) if "default" in others else None
        case dict():
            return 'must be a value, { key = "…", default = …, aliases = { … } } or { formula = "…" }'
    expected = expectation(block, rule)
    return expected and f"= {rule!r:.80} is not supported (it must be {expected})"


def _name_faults(place: str, names: Any) -> Iterator[str]:
    yield from _table_faults(place, names, ("roles", *_NAME_LISTS))
    if not isinstance(names, dict):
        return
    for key in _NAME_LISTS:
        if isinstance(value := names.get(key, []), str) or not _is_text(value):
            yield f"{place}{key} must be a list of strings"
        elif key == "transposed":
            yield from (unknown(role, ROLES, f"{place}{key}: ") for role in value if role not in ROLES)
    roles = names.get("roles", {})
    yield from _table_faults(f"{place}roles.", roles, None)
    for role, name in roles.items() if isinstance(roles, dict) else ():
        if re.sub(r"^encoder_|\.(weight|bias)$", "", role) not in ROLES:
            yield unknown(role, ROLES, f"{place}roles.")
        elif not _is_text(name):
            yield f"{place}roles.{role} must be a name or a list of names"


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(each, str) for each in value))
