"""Everything that can be refused from configs, headers and tokenizers is refused before any weights download.

`plan` and loading both come through here, which is why they refuse the same models with the same words.
"""

from collections.abc import Sequence

from tokenmill.backends.cuda.limits import require_supported
from tokenmill.config.settings import ModelSettings
from tokenmill.errors import ModelError, SettingsError, TensorsNeededError
from tokenmill.runner.blueprint import Blueprint, make_blueprint
from tokenmill.runner.budget import Bytes
from tokenmill.runner.drafts import draft_blueprint
from tokenmill.runner.hardware import require_room
from tokenmill.text import Tokenizer, load_tokenizer


def preview(settings: ModelSettings, devices: str) -> Blueprint:
    """Makes the blueprint of a model that is to be loaded. `fetch_weights` completes it."""
    try:
        return make_blueprint(settings, devices, weights=False)
    except TensorsNeededError:  # Only PyTorch's files have no header that could be read ahead.
        return make_blueprint(settings, devices)


def check_models(previews: Sequence[Blueprint]) -> list[Blueprint]:
    """Raises what loading them would, but for a lack of memory or of files. Gives them with their drafts."""
    drafts = [draft_blueprint(each, weights=False) for each in previews]
    everyone = [*previews, *filter(None, drafts)]
    _check_gpu_limits(everyone)
    _check_tokenizers(previews, drafts)
    return everyone


def fetch_weights(previews: Sequence[Blueprint], reclaimable: Bytes | None = None) -> list[Blueprint]:
    """Downloads nothing unless all of the models, with their drafts, can be loaded together.

    `reclaimable` is the memory that other models could give up for them.
    """
    drafts = [draft_blueprint(each, weights=False) for each in previews]
    everyone = [*previews, *filter(None, drafts)]
    _check_gpu_limits(everyone)
    if all(each.checkpoint.has_weights for each in everyone):
        return list(previews)  # Loading makes the same checks, and reads the tokenizers and the weights side by side.
    _check_tokenizers(previews, drafts)
    for each in everyone:
        if each.checkpoint.missing_weights:
            raise ModelError(each.checkpoint.missing_weights)
    require_room(everyone, reclaimable)
    for draft in filter(None, drafts):
        draft.with_weights()
    return [each.with_weights() for each in previews]


def load_shared_tokenizer(model: Blueprint, draft: Blueprint | None) -> Tokenizer:
    """Loads the model's tokenizer, which must suit its draft too."""
    tokenizer = load_tokenizer(model.checkpoint)
    if draft and not _have_same_tokens(tokenizer, load_tokenizer(draft.checkpoint)):
        raise SettingsError(
            f"{draft.settings.source} cannot draft for {model.name}, because their vocabularies differ. "
            "Give --draft a smaller model of the same family."
        )
    return tokenizer


def _check_gpu_limits(models: Sequence[Blueprint]) -> None:
    for shard in (shard for model in models for shard in model.shards if shard.device.is_gpu):
        require_supported(shard.graph, shard.encodings, shard.kv_cache)


def _check_tokenizers(models: Sequence[Blueprint], drafts: Sequence[Blueprint | None]) -> None:
    """A folder without weights can be planned from its config, whether or not its other files have arrived."""
    for model, draft in zip(models, drafts, strict=True):
        if not model.checkpoint.missing_weights:
            load_shared_tokenizer(model, None if draft and draft.checkpoint.missing_weights else draft)


def _have_same_tokens(first: Tokenizer, second: Tokenizer) -> bool:
    """Either may have further tokens after those that they share."""
    return all(first.pieces[token] == second.pieces[token] for token in range(min(first.vocab_size, second.vocab_size)))
