"""The small model that `--draft` names."""

from dataclasses import replace

from tokenmill.config.devices import format_groups
from tokenmill.config.settings import DRAFT_METHODS, ModelSettings
from tokenmill.errors import SettingsError
from tokenmill.runner.blueprint import Blueprint, make_blueprint


def draft_blueprint(main: Blueprint, *, weights: bool = True) -> Blueprint | None:
    """Gives the blueprint of the draft model, or None if the settings name none."""
    settings = main.settings
    if settings.draft in DRAFT_METHODS or main.is_encoder_only:
        return None
    if main.is_encoder_decoder or main.is_partitioned:
        why = "has an encoder" if main.is_encoder_decoder else "runs on several devices"
        raise SettingsError(f"{main.name} {why}, so it cannot take a model as its --draft. Use ngram or none.")
    own = ModelSettings(
        source=settings.draft,
        name=f"{main.name}'s draft",
        weights=settings.weights,
        kv_cache=settings.kv_cache,
        kv_cache_tokens=settings.kv_cache_tokens,
        max_image_tokens=0,
        max_concurrent=settings.max_concurrent,
    )
    devices = format_groups(main.groups)
    draft = make_blueprint(own, devices, weights=weights)
    if draft.spec.config.network != "decoder":
        raise SettingsError(f"--draft must be a decoder-only model, and {settings.draft} has an encoder.")
    if draft.max_context <= main.max_context:
        return draft
    return make_blueprint(replace(own, max_context=main.max_context), devices, weights=weights)
