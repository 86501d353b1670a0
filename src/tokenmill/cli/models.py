"""Defines `tokenmill models`, which manages the downloads in the Hugging Face cache."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, TypedDict

import typer

from tokenmill.cli import output
from tokenmill.cli.options import sole_settings_file
from tokenmill.cli.output import AsJson
from tokenmill.cli.startup import size_in_words
from tokenmill.config.settings import DRAFT_METHODS, ModelSettings
from tokenmill.errors import ModelError, SettingsError, quoted

if TYPE_CHECKING:
    from tokenmill.checkpoint.hub import HubModel

models_app = typer.Typer(no_args_is_help=True, help="Download models ahead of time, list them, or remove them.")

_NAME_HELP = "OWNER/NAME on Hugging Face, or OWNER/NAME:TYPE for one of its GGUF files"


class _Download(TypedDict):
    name: str
    bytes: int
    complete: bool  # No weights or other files that serving needs are missing.
    gguf_files: list[str]


@models_app.command()
def pull(
    names: Annotated[list[str], typer.Argument(metavar="MODEL", help=f"{_NAME_HELP}. Or one settings file.")],
) -> None:
    """Download models, or bring them up to their newest revision. With a settings file, all that it names."""
    from tokenmill.checkpoint.source import hub_model
    from tokenmill.checkpoint.vision import fetch_vision
    from tokenmill.model.vision import has_tower
    from tokenmill.runner.preflight import preview

    if path := sole_settings_file(names):
        from tokenmill.config.settings_file import read_settings_file

        settings = read_settings_file(path)
        others = [model.draft for model in settings.models if model.draft not in DRAFT_METHODS]
        others += filter(None, (settings.retrieval.embedder, settings.retrieval.reranker))
        models = [*settings.models, *(ModelSettings(source=source) for source in others)]
    else:
        models = [ModelSettings(source=name) for name in names]
    remote = {model.source: model for model in models if not path or hub_model(model.source)}
    on_hub = {source: _on_hub(source) for source in remote}
    for model in remote.values():  # A model that cannot be run is refused before any weights download.
        preview(model, "cpu")
    for source, download in on_hub.items():
        checkpoint = replace(download.fetch(weights=True), name=source)
        if remote[source].max_image_tokens != 0 and not remote[source].mmproj and has_tower(checkpoint):
            fetch_vision(checkpoint)
        print(f"{source} is downloaded.")


@models_app.command("list")
def list_downloads(as_json: AsJson = False) -> None:
    """List the downloaded models with their sizes. Other programs share the cache, so theirs show too."""
    from tokenmill.checkpoint.hub_cache import cache_folder, cached_repositories

    downloads = [_describe(repository) for repository in cached_repositories()]
    if as_json:
        print(json.dumps({"folder": str(cache_folder()), "models": downloads}))
        return
    width = max((len(each["name"]) for each in downloads), default=0)
    for each in downloads:
        remarks = ", ".join(each["gguf_files"]) if each["complete"] else "incomplete"
        print(output.printable(f"{each['name']:{width}}  {size_in_words(each['bytes']):>9}  {remarks}".rstrip()))
    output.note(f"{size_in_words(sum(each['bytes'] for each in downloads))} in {cache_folder()}")


@models_app.command()
def remove(names: Annotated[list[str], typer.Argument(metavar="MODEL", help=f"{_NAME_HELP}.")]) -> None:
    """Delete downloads, for every program that shares the cache. A model that is loaded goes on serving."""
    from tokenmill.checkpoint.hub_cache import RepositoryCache, cached_repositories
    from tokenmill.config.inferflow.problems import suggestion

    models, present = {name: _on_hub(name) for name in names}, cached_repositories()
    for model in (model for model in models.values() if model.repository not in present):
        raise ModelError(f"{model.repository} has not been downloaded.{suggestion(model.repository, present)}")
    for name, model in models.items():
        cache = RepositoryCache(model.repository)
        size_before = cache.size_bytes()
        try:
            model.remove()
        except OSError as error:
            raise ModelError(f"Cannot remove {name}: {error}.") from None
        print(f"Removed {name} ({size_in_words(size_before - cache.size_bytes())}).")


def _on_hub(name: str) -> "HubModel":
    from tokenmill.checkpoint.source import hub_model

    if model := hub_model(name):
        return model
    raise SettingsError(f"{quoted(name)} is a path, or no name at all. Give {_NAME_HELP}.")


def _describe(repository: str) -> _Download:
    from tokenmill.checkpoint.filenames import gguf_models
    from tokenmill.checkpoint.hub import HubModel
    from tokenmill.checkpoint.hub_cache import RepositoryCache

    cache = RepositoryCache(repository)
    gguf_files = [*gguf_models(cache.files())]
    is_complete = any(HubModel(repository, each).cached_path() for each in (None, *gguf_files))
    return {"name": repository, "bytes": cache.size_bytes(), "complete": is_complete, "gguf_files": gguf_files}
