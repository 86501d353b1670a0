"""Expands `${name}` and `$(name)` in an ini file's values."""

import re
from collections.abc import Mapping

from tokenmill.config.inferflow.dialect import Entry, IniFile, Section
from tokenmill.config.inferflow.problems import MAX_REPORTED, Place, Problems, suggestion
from tokenmill.errors import quoted

MAX_DEPTH = 50
# This limits a whole file, because thirty macros that each double the one before would fill the memory.
MAX_EXPANDED_CHARACTERS = 16 * 2**20

_MACRO = re.compile(r"\$\{([^${}]*)\}|\$\(([^$()]*)\)")
_ALIASES = {
    "data_home_dir": "data_root_dir",
    "datarootdir": "data_root_dir",
    "datahomedir": "data_root_dir",
    "appdir": "app_dir",
    "runname": "run_name",
    "appname": "app_name",
}


class MacroError(Exception):
    def __init__(self, place: Place, message: str) -> None:
        super().__init__(message)
        self.place = place


class Macros:
    def __init__(self, ini: IniFile, built_in: Mapping[str, str], problems: Problems) -> None:
        self._ini = ini
        self._built_in = built_in
        self._problems = problems
        self._expanded: dict[Place, str] = {}
        self._characters_left = MAX_EXPANDED_CHARACTERS
        self._unknown_count = 0

    def expand(self, section: Section, entry: Entry, trail: tuple[Place, ...] = ()) -> str:
        """Returns the entry's value with its macros expanded, or raises MacroError.

        `trail` holds the entries whose expansion led to this one, which is how a cycle is found.
        """
        if entry.place in trail:
            cycle = [*trail[trail.index(entry.place) :], entry.place]
            raise MacroError(entry.place, f"macros form a cycle: {' -> '.join(place.label for place in cycle)}.")
        if len(trail) > MAX_DEPTH:
            raise MacroError(trail[0], f"macros are nested more than {MAX_DEPTH} deep.")
        if entry.place not in self._expanded:
            if "\ufffd" in entry.value or "\0" in entry.value:
                raise MacroError(entry.place, "the value is not valid text. Save the file as UTF-8 or UTF-16.")
            longer = (*trail, entry.place)
            self._expanded[entry.place] = _MACRO.sub(lambda match: self._replace(match, section, longer), entry.value)
        return self._expanded[entry.place]

    def _replace(self, match: re.Match[str], section: Section, trail: tuple[Place, ...]) -> str:
        value = self._look_up(_name(match), section, trail)
        self._characters_left -= len(value)
        if self._characters_left < 0:
            raise MacroError(trail[0], f"the file's macros expand to more than {MAX_EXPANDED_CHARACTERS} characters.")
        return value

    def _look_up(self, written: str, section: Section, trail: tuple[Place, ...]) -> str:
        name = _ALIASES.get(written.lower(), written.lower())
        if name in self._built_in:
            return self._built_in[name]
        if name == "model_name" and section.name.lower().startswith("model."):
            return section.name[len("model.") :]
        if name == "global_model_dir":
            main = self._ini.section("main")
            return self.expand(main, main.entries[name], trail) if name in main.entries else ""
        owner_name, _, key = name.rpartition("/")
        owner = self._ini.section(owner_name) if owner_name else section
        if key in owner.entries:
            return self.expand(owner, owner.entries[key], trail)
        self._unknown_count += 1
        if self._unknown_count <= MAX_REPORTED:
            hint = suggestion(name, [*self._built_in, "model_name", "global_model_dir"])
            self._problems.warn(trail[-1], f"there is no macro {quoted(written)}, so the bare name is used.{hint}")
        return written


def keys_used_as_macros(ini: IniFile) -> set[str]:
    values = (entry.value for section in ini.sections.values() for entry in section.entries.values())
    return {_name(match).lower().rpartition("/")[2] for value in values for match in _MACRO.finditer(value)}


def _name(match: re.Match[str]) -> str:
    return match[0][2:-1].strip()
