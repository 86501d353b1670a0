"""A model as a list of layers. Each names its mixer, its feed-forward part and what its cache must hold."""

from dataclasses import dataclass
from typing import Literal

from tokenmill.spec.schema import ModelConfig

# A mixer is the part of a layer that lets tokens see each other. Each has a file in model/mixers/.
Mixer = Literal["attention"]
FeedForward = Literal["dense", "experts"]


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    index: int
    mixer: Mixer
    feed_forward: FeedForward
    inner_width: int
    kv_heads: int
    head_dim: int
    window: int | None
    is_rotated: bool


def layer_specs(config: ModelConfig, *, of_encoder: bool) -> list[LayerSpec]:
    return [
        LayerSpec(
            index=index,
            mixer="attention",
            feed_forward="experts" if config.experts and index not in config.dense_layers else "dense",
            inner_width=config.encoder_inner_width if of_encoder else config.inner_width,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            window=None if index in config.unwindowed_layers else config.window,
            is_rotated=config.positions == "rotary" and index not in config.unrotated_layers,
        )
        for index in range(config.encoder_layers if of_encoder else config.layers)
    ]
