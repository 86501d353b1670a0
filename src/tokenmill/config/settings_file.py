"""Reads `tokenmill.toml`. The settings' dataclasses say which keys a table has, so a new field needs no code here."""

import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from tokenmill.config.encodings import decode_text
from tokenmill.config.inferflow.problems import MAX_REPORTED, suggestion
from tokenmill.config.keys import KeySettings, clashes, hash_of
from tokenmill.config.settings import (
    ModelSettings,
    RetrievalSettings,
    ServerSettings,
    Settings,
    flag_name,
    store_model_name,
)
from tokenmill.errors import InvalidRequestError, SettingsError, TokenmillError, quoted
from tokenmill.types.sampling import SAMPLING_FIELDS, SamplingParams
from tokenmill.types.strategy import Strategy
from tokenmill.wording import escaped

S = TypeVar("S", ModelSettings, ServerSettings, RetrievalSettings, Settings, KeySettings)
Table = Mapping[str, Any]

MAX_FILE_BYTES = 4 << 20

_SECTIONS = ("server", "models", "keys")
_OWN_TABLES = ("name", "models", "server", "retrieval", "keys")  # The file's structure gives these fields.
_PER_MODEL = ("source", "aliases")  # The other settings of a model may stand in [server] too, for all models.
_MODEL_NAMES = ("source", "draft", "embedder", "reranker")  # Each is a path, or else a name on Hugging Face.
_INPUT_FILES = ("spec", "mmproj", "model_dir", "tls_cert", "tls_key")
_SAMPLING_KEYS = tuple(name for name in SAMPLING_FIELDS if name != "strategy")
_MAY_BE_NUMBERS = ("devices", "replicas")
_IN_WORDS = {str: "text in quotes", Path: "a path in quotes", int: "a whole number", float: "a number"}


def read_settings_file(path: Path, try_model: Callable[[ModelSettings], object] | None = None) -> Settings:
    """Raises one SettingsError with a line for each mistake. What `try_model` raises counts as a mistake too."""
    reader = _Reader(path.absolute().parent, try_model)
    settings = reader.settings(_parse(path))
    if reader.problems:
        lines = [escaped(f"{path}: {problem}") for problem in reader.problems[:MAX_REPORTED]]
        more = len(reader.problems) - len(lines)
        raise SettingsError("\n".join(lines + [f"... and {more} more."] * (more > 0)))
    return settings


def _parse(path: Path) -> Table:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise SettingsError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB, the limit for a settings file.")
        return tomllib.loads(decode_text(content))
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SettingsError(f"{path} is not valid TOML: line {line} is not in UTF-8. Save it as UTF-8.") from None
    except RecursionError:
        raise SettingsError(f"{path} nests its values too deeply.") from None
    except ValueError as error:  # The line itself is not shown, since it may hold a key.
        raise SettingsError(f"{path} is not valid TOML: {error}.") from None


@dataclass
class _Reader:
    folder: Path  # Relative paths start here.
    try_model: Callable[[ModelSettings], object] | None
    problems: list[str] = field(default_factory=list)

    def settings(self, document: Table) -> Settings:
        for key in (key for key in document if key not in _SECTIONS):
            hint = _home_of(key) or suggestion(key, _SECTIONS) or " The tables are server, models.NAME and keys.NAME."
            self._refuse(_shown(key), f"there is no such table.{hint}")
        server, models, keys = (self._table(name, document.get(name, {})) for name in _SECTIONS)
        if not document.get("models"):
            self._refuse("models", 'there is none. Add a table such as [models.chat], with source = "OWNER/NAME".')

        given = self._known("server", server, _SERVER_KEYS)
        process = self._fill("server", Settings(models=()), given)
        given.pop("devices", None)  # They are the process's, which a model's own override.
        retrieval = self._fill("server", RetrievalSettings(), given)
        listening = self._fill("server", ServerSettings(), given)
        shared = self._fill("server", ModelSettings(source="-"), given)

        served = tuple(self._model(name, table, shared) for name, table in models.items())
        self._check_aliases(served)
        names = [*models, *(store_model_name(each) for each in (retrieval.embedder, retrieval.reranker) if each)]
        named_keys = tuple(filter(None, (self._key(name, table, names) for name, table in keys.items())))
        if found := clashes(named_keys, (*listening.api_keys, *listening.admin_keys)):
            self.problems += found
        else:
            listening = replace(listening, keys=named_keys)
        return replace(process, models=served, server=listening, retrieval=retrieval)

    def _model(self, name: str, value: object, shared: ModelSettings) -> ModelSettings:
        where, problems_before = f"models.{_shown(name)}", len(self.problems)
        if not (name.strip() and name.isprintable()):
            self._refuse(where, "a model's name must be printable, and not empty.")
        table = self._table(where, value)
        if "source" not in table and (inner := _inner_table(table, "source")):
            self._refuse(f"{where}.{inner}", f'a name with a dot needs quotes, as in [models."{name}.{inner}"].')
            return replace(shared, name=name)
        model = self._fill(where, replace(shared, name=name), self._known(where, table, _MODEL_KEYS))
        if table is value and table.get("source") in (None, ""):
            self._refuse(where, "source is missing. It is a Hugging Face name, a folder or a file.")
        if model.tensor_dump and not model.study_mode:
            self._refuse(where, "tensor_dump needs study = true.")
        if self.try_model and len(self.problems) == problems_before:
            try:
                self.try_model(model)
            except TokenmillError as error:
                self._refuse(where, str(error))
        return model

    def _check_aliases(self, models: Iterable[ModelSettings]) -> None:
        owners = {model.name: model.name for model in models}
        for model in models:
            for alias in model.aliases:
                if (owner := owners.setdefault(alias, model.name)) != model.name:
                    where = f"models.{_shown(model.name or '')}.aliases"
                    self._refuse(where, f"{quoted(alias)} already stands for the model {owner}.")

    def _key(self, name: str, value: object, model_names: list[str]) -> KeySettings | None:
        where = f"keys.{_shown(name)}"
        table = self._table(where, value)
        if "sha256" not in table and (inner := _inner_table(table, "sha256")):
            self._refuse(f"{where}.{inner}", f'a name with a dot needs quotes, as in [keys."{name}.{inner}"].')
            return None
        if table is value and "sha256" not in table:
            self._refuse(where, "sha256 is missing. `tokenmill keys new NAME` prints a secret and its hash.")
        stand_in = KeySettings(name="key", sha256=hash_of(os.urandom(16)))
        key = self._fill(where, stand_in, self._known(where, table, _KEY_KEYS))
        for model in (model for model in key.models or () if model not in model_names):
            self._refuse(f"{where}.models", f"there is no model {quoted(model)}.{suggestion(model, model_names)}")
        try:
            return replace(key, name=name)
        except SettingsError as error:
            self._refuse_each(where, error)
            return None

    def _table(self, where: str, value: object) -> Table:
        if isinstance(value, dict):
            return value
        heading = f"{where}.NAME" if where in ("models", "keys") else where
        self._refuse(where, f"this must be a table, under the heading [{heading}].")
        return {}

    def _known(self, where: str, table: Table, spellings: Mapping[str, str]) -> dict[str, tuple[str, Any]]:
        """Maps each field that the table sets to its key, as it is written, and its value."""
        given: dict[str, tuple[str, Any]] = {}
        for key, value in table.items():
            if (name := spellings.get(key.replace("-", "_"))) is None:
                hint = _home_of(key) or suggestion(key.lower(), spellings)
                self._refuse(f"{where}.{_shown(key)}", f"there is no such setting here.{hint}")
            elif name in given:
                self._refuse(f"{where}.{key}", f"{given[name][0]} is the same setting. Keep one of them.")
            else:
                given[name] = key, value
        return given

    def _fill(self, where: str, settings: S, given: Mapping[str, tuple[str, Any]]) -> S:
        """Sets one field at a time, so that whatever the settings refuse is put down to the right key."""
        for each in (each for each in fields(settings) if each.name in given):
            key, value = given[each.name]
            try:
                settings = replace(settings, **{each.name: self._value(each.name, _TYPES[type(settings)], value)})
            except _WrongTypeError as error:
                found = f", not {quoted(value)}" if each.repr else ""  # The other fields hold secrets.
                self._refuse(f"{where}.{key}", f"must be {error}{found}.")
            except (SettingsError, InvalidRequestError) as error:
                self._refuse_each(f"{where}.{key}", error, subject=f"--{flag_name(each.name)}|{each.name}")
        return settings

    def _value(self, name: str, types: Mapping[str, Any], value: Any) -> Any:
        if name == "strategy":
            return Strategy.parse(value)
        if name == "sampling" and isinstance(value, dict):
            return _sampling(value)
        value = _typed(str(value) if name in _MAY_BE_NUMBERS and type(value) is int else value, types[name])
        if isinstance(value, Path):
            value = self._located(value)
            if name in _INPUT_FILES and not os.path.exists(value):  # noqa: PTH110 - Path's raises for overlong names
                raise SettingsError(f"{value} does not exist.")
        elif name in _MODEL_NAMES and value and not (name == "draft" and value in ("none", "ngram")):
            path = self._located(value)
            return str(path) if value.startswith((".", "~")) or os.path.exists(path) else value  # noqa: PTH110
        return value

    def _located(self, path: str | Path) -> Path:
        return self.folder / os.path.expanduser(path)  # noqa: PTH111 - Path.expanduser raises for an unknown user

    def _refuse(self, where: str, problem: str) -> None:
        self.problems.append(f"{where}: {problem}")

    def _refuse_each(self, where: str, error: Exception, subject: str = "") -> None:
        """The settings' own messages begin by naming a flag or a key, for which `where` stands here."""
        for line in str(error).splitlines():
            self._refuse(where, re.sub(rf"^(keys\.\S*: )?(({subject}) )?", "", line))


class _WrongTypeError(Exception):
    """Its message says what was expected."""


def _typed(value: Any, kind: Any) -> Any:
    """Converts a value of TOML's to a field's type."""
    origin, arguments = get_origin(kind), [each for each in get_args(kind) if each is not NoneType]
    if origin in (Union, UnionType):  # Of `str | tuple[str, ...]` the last is the wider.
        return _typed(value, arguments[-1])
    if origin is Literal:  # The settings check the value.
        return _typed(value, str)
    if origin is tuple:
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            raise _WrongTypeError("a list of texts in quotes")
        return tuple(items)
    if origin is Mapping:
        if not isinstance(value, dict):
            raise _WrongTypeError("a table, as in { key = value }")
        return {key: _typed(item, arguments[1]) for key, item in value.items()}
    accepted = {float: (int, float), Path: (str,)}.get(kind, (kind,))
    if type(value) not in accepted or (isinstance(value, str) and "\0" in value):
        raise _WrongTypeError(_IN_WORDS.get(kind, "true or false"))
    return Path(value) if kind is Path else value


def _sampling(table: Table) -> Table:
    problems = []
    for key, value in table.items():
        if key not in _SAMPLING_KEYS:
            hint = suggestion(key, _SAMPLING_KEYS) or f" It takes {', '.join(_SAMPLING_KEYS)}."
            problems.append(f"there is no parameter {_shown(key)}.{hint}")
            continue
        try:
            SamplingParams(**{key: value})
        except InvalidRequestError as error:
            problems.append(str(error))
    if problems:
        raise SettingsError("\n".join(problems))
    return table


def _inner_table(table: Table, required: str) -> str | None:
    """Finds the rest of a name such as `qwen2.5`, which TOML takes for a table within a table."""
    return next((key for key, value in table.items() if isinstance(value, dict) and required in value), None)


def _home_of(key: str) -> str:
    homes = {"server": _SERVER_KEYS, "models.NAME": _MODEL_KEYS, "keys.NAME": _KEY_KEYS}
    return next((f" It belongs in [{home}]." for home, keys in homes.items() if key.replace("-", "_") in keys), "")


def _shown(key: str) -> str:
    return key if re.fullmatch(r"[\w-]{1,80}", key) else quoted(key)


def _spellings(*kinds: type, without: Iterable[str]) -> dict[str, str]:
    """A field goes by its own name and by its flag's, such as `queue_timeout_s` and `queue_timeout`."""
    names = [each.name for kind in kinds for each in fields(kind) if each.name not in without]
    return {spelling: name for name in names for spelling in (name, flag_name(name).replace("-", "_"))}


_PROCESS_KINDS = (Settings, ServerSettings, RetrievalSettings)
_TYPES = {kind: get_type_hints(kind) for kind in (*_PROCESS_KINDS, ModelSettings, KeySettings)}
_SERVER_KEYS = _spellings(*_PROCESS_KINDS, ModelSettings, without=(*_OWN_TABLES, *_PER_MODEL))
_MODEL_KEYS = _spellings(ModelSettings, without=["name"])
_KEY_KEYS = _spellings(KeySettings, without=["name"])
