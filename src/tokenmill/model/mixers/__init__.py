"""The parts of a layer that let tokens see each other. A new mixer is a file here and a line in MIXERS."""

from typing import Protocol

from tokenmill.model.mixers import attention, delta_net, latent_attention, mamba2, short_convolution
from tokenmill.model.recorder import Recorder
from tokenmill.ops.cache import CacheGroup
from tokenmill.ops.graph import Value
from tokenmill.spec.layers import LayerSpec, Mixer
from tokenmill.spec.schema import ModelConfig


class MixerModule(Protocol):
    OUTPUT_ROLE: str

    def record(self, recorder: Recorder, x: Value, layer: LayerSpec) -> Value:
        """Records all but the output projection, which the stack adds for every mixer."""

    def cache(self, config: ModelConfig, layer: LayerSpec, context: int) -> CacheGroup | None:
        """Gives what the layer keeps, as a group without layers. Layers that give equal ones share a group."""


MIXERS: dict[Mixer, MixerModule] = {
    "attention": attention,
    "latent_attention": latent_attention,
    "delta_net": delta_net,
    "mamba2": mamba2,
    "short_convolution": short_convolution,
}
