"""A model as a list of layers. Each names its mixer, its feed-forward part and what its cache must hold."""

from dataclasses import dataclass
from typing import Literal

from tokenmill.spec.schema import ModelConfig, RecurrentMixer

Mixer = Literal["attention", "latent_attention"] | RecurrentMixer
FeedForward = Literal["dense", "experts", "experts_beside_dense"]


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    index: int
    mixer: Mixer | None
    feed_forward: FeedForward | None
    inner_width: int
    kv_heads: int
    head_dim: int
    window: int | None
    is_rotated: bool
    keys_are_values: bool
    cache_layer: int  # It attends to this layer's cache, which is its own unless it shares an earlier one's.


def layer_specs(config: ModelConfig, *, of_encoder: bool) -> list[LayerSpec]:
    return [
        _layer(config, index, of_encoder) for index in range(config.encoder_layers if of_encoder else config.layers)
    ]


def mtp_layer_spec(config: ModelConfig) -> LayerSpec:
    """The MTP layer follows the model's own. No list of exceptions names it, so it has attention and any experts."""
    return _layer(config, config.layers, of_encoder=False)


def cache_layer(config: ModelConfig, index: int) -> int | None:
    """Gives None for a layer that is to share a cache, if no earlier layer has one with its window."""
    first_sharing, unwindowed = config.layers - config.shared_kv_layers, config.unwindowed_layers
    if index < first_sharing or not config.shared_kv_layers:
        return index
    owners = (layer for layer in reversed(range(first_sharing)) if _mixer(config, layer) == "attention")
    return next((layer for layer in owners if (layer in unwindowed) == (index in unwindowed)), None)


def _layer(config: ModelConfig, index: int, of_encoder: bool) -> LayerSpec:
    is_unwindowed, owner = index in config.unwindowed_layers, cache_layer(config, index)
    assert owner is not None, "resolve_spec has checked this"
    own_width = config.inner_width if owner == index else config.shared_kv_inner_width
    return LayerSpec(
        index=index,
        mixer=_mixer(config, index),
        feed_forward=_feed_forward(config, index),
        inner_width=config.encoder_inner_width if of_encoder else own_width,
        kv_heads=config.unwindowed_kv_heads if is_unwindowed else config.kv_heads,
        head_dim=config.unwindowed_head_dim if is_unwindowed else config.head_dim,
        window=None if is_unwindowed else config.window,
        is_rotated=config.positions == "rotary" and index not in config.unrotated_layers,
        keys_are_values=is_unwindowed and config.unwindowed_keys_are_values,
        cache_layer=owner,
    )


def _mixer(config: ModelConfig, index: int) -> Mixer | None:
    if index in config.layers_without_mixer:
        return None
    if index in config.recurrent_layers:
        return config.recurrent_mixer
    return "latent_attention" if config.latent_dim else "attention"


def _feed_forward(config: ModelConfig, index: int) -> FeedForward | None:
    if index in config.layers_without_feed_forward:
        return None
    if not config.experts or index in config.dense_layers:
        return "dense"
    return "experts_beside_dense" if config.experts_beside_dense else "experts"
