"""Reads the `[app_env.*]` sections, and finds the folders that macros and relative paths start from."""

from dataclasses import dataclass
from pathlib import Path

from tokenmill.config.inferflow.dialect import IniFile
from tokenmill.config.inferflow.problems import Problems
from tokenmill.config.inferflow.values import Document
from tokenmill.config.settings import ServerSettings

_LEAST_LOG_BYTES = 4096
_MAX_LOG_FILES = 1000


@dataclass(frozen=True, kw_only=True)
class Environment:
    app_name: str
    macros: dict[str, str]
    bases: tuple[Path, ...]  # A relative path is looked for in these folders.
    data_root: Path | None
    logging: ServerSettings  # Only the log's fields are filled in.
    status_file: Path | None


def read_environment(ini: IniFile, app_name: str, problems: Problems) -> Environment:
    config_dir = ini.path.parent
    # Inferflow's relative paths start at its executable, which is built into release/ beside the ini files.
    release = config_dir / "release"
    bases = (release, config_dir) if release.is_dir() else (config_dir, release)
    macros = {"config_dir": f"{config_dir}/", "app_dir": f"{bases[0]}/", "app_name": app_name}

    base = Document(ini, macros, problems).values("app_env.base")
    data_root = base.path("data_root_dir", bases)
    macros = macros | {"data_root_dir": f"{data_root or config_dir}/", "run_name": base.text("run_name")}
    if base.boolean("is_daemon"):
        base.warn("is_daemon", "the process stays in the foreground. Run it under a service manager such as systemd.")

    document = Document(ini, macros, problems)
    status = document.values("app_env.status_manager")
    return Environment(
        app_name=app_name,
        macros=macros,
        bases=bases,
        data_root=data_root,
        logging=_read_logging(document, app_name, bases),
        status_file=status.path("status_file", bases) if status.boolean("enable_monitoring") else None,
    )


def _read_logging(document: Document, app_name: str, bases: tuple[Path, ...]) -> ServerSettings:
    logging = document.values("app_env.logging")
    if not logging.boolean("enable_logging"):
        return ServerSettings()
    logging.required("log_dir", "the folder for the log, or set enable_logging = 0")
    folder = logging.path("log_dir", bases)
    max_bytes = logging.integer("max_size_per_file", 0, -1, 10**12)
    files = logging.integer("max_file_count", ServerSettings.log_backups + 1, -1, _MAX_LOG_FILES)
    return ServerSettings(
        log_file=folder / f"{logging.text('log_name') or app_name}.log" if folder else None,
        log_max_mib=max(max_bytes, _LEAST_LOG_BYTES) / 2**20 if max_bytes > 0 else ServerSettings.log_max_mib,
        log_backups=max(1, (files if files > 0 else _MAX_LOG_FILES) - 1),
    )
