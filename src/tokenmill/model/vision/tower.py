"""A checkpoint's vision tower before it is loaded: what an image becomes in the prompt, and what it will cost."""

import platform
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tokenmill.checkpoint import Checkpoint
from tokenmill.checkpoint.files import FileTensor
from tokenmill.checkpoint.support import refuse_unsupported_storage
from tokenmill.checkpoint.vision import has_mmproj, open_vision
from tokenmill.config.settings import ModelSettings
from tokenmill.errors import ModelError
from tokenmill.model.precision import choose_precision
from tokenmill.model.vision.encoding import LoadedTower
from tokenmill.model.vision.layout import ImageLayout, Pixels, cut, lay_out, most_tokens
from tokenmill.model.vision.segments import Segments, record_segments
from tokenmill.model.vision.tensors import TowerTensors
from tokenmill.ops.backend import Backend
from tokenmill.ops.graph import Graph
from tokenmill.ops.weights import FLOAT_TYPES, Encoding, Weight
from tokenmill.spec import ModelSpec
from tokenmill.spec.files import TOWERS, known_architectures
from tokenmill.spec.resolve import resolve_tower
from tokenmill.spec.schema import ModelConfig

if TYPE_CHECKING:
    from PIL.Image import Image

# One piece of an encoding takes so many patches through a layer.
_CPU_PIECE_ROWS = 256
_GPU_PIECE_ROWS = 8192
_SHARED_BUFFER_COPIES = 2  # The second is for raw sums, and for the gaps that an allocator leaves.


@dataclass(frozen=True, eq=False)
class Tower:
    config: ModelConfig
    decoder: ModelConfig
    segments: Segments
    positions: Weight
    standardization: tuple[Weight, ...]  # These are a bias and a scale, if the tower has them.
    encodings: dict[Weight, Encoding]
    dtype: str
    key_dtype: str  # Attention holds its keys and values in this type.
    piece_rows: int
    shares_buffers: bool  # On a GPU the segments take turns in the same memory. On a CPU each keeps its own.
    fingerprint: str  # It changes whenever the features of an image might.

    @property
    def marker(self) -> str:
        """The chat template writes this for an image, and a layout's text replaces it."""
        return self.config.image_marker

    @property
    def token(self) -> str:
        """The rows of this token get the features."""
        return self.config.image_token

    @property
    def filler_token(self) -> int | None:
        """If there is one, the decoder must be given this id in the rows that get features."""
        return self.decoder.image_filler_token

    @property
    def looks_ahead(self) -> bool:
        """Says whether a view's tokens see each other in the decoder, and so must be computed in one step."""
        return self.decoder.image_lookahead != "none"

    @property
    def has_axes(self) -> bool:
        return bool(self.decoder.rope_row_pairs or self.decoder.rope_column_pairs)

    @property
    def feature_width(self) -> int:
        return self.decoder.width * (1 + len(self.segments.deepstack))

    @property
    def parameters(self) -> int:
        return sum(weight.size for weight in self.weights())

    def weights(self) -> list[Weight]:
        return [*_as_one_graph(self.segments).weights(), self.positions, *self.standardization]

    def most_tokens(self, max_tokens: int | None = None) -> int:
        return most_tokens(self.config, max_tokens)[0]

    def most_view_tokens(self, max_tokens: int | None = None) -> int:
        return most_tokens(self.config, max_tokens)[1]

    def scratch_bytes(self, max_tokens: int | None = None) -> int:
        """Estimates the memory that encoding the largest image takes, with its features."""
        config, patches = self.config, self.most_view_tokens(max_tokens) * self.config.merge_size**2
        attention_width = (config.heads + 2 * config.kv_heads) * config.head_dim
        state = patches * (config.width + attention_width + 3 * attention_width // self.segments.attention_parts)
        copies = _SHARED_BUFFER_COPIES if self.shares_buffers else len(self.segments.between)
        buffers = copies * min(patches, self.piece_rows) * (6 * config.width + 2 * config.inner_width)
        table = self.positions.size if config.patch_positions == "grid" else 0
        return 4 * (state + buffers + table + self.most_tokens(max_tokens) * self.feature_width)

    def layout(self, width: int, height: int, max_tokens: int | None = None) -> ImageLayout:
        return lay_out(self.config, (width, height), max_tokens, has_axes=self.has_axes)

    def prepare(self, image: "Image", layout: ImageLayout) -> Pixels:
        """Scales and cuts an RGB image."""
        return cut(self.config, image, layout)

    def load(self, backend: Backend, max_tokens: int | None = None) -> LoadedTower:
        """The result has room for the images that were laid out with the same `max_tokens`."""
        return LoadedTower(self, backend, self.most_view_tokens(max_tokens) * self.config.merge_size**2)


def has_tower(checkpoint: Checkpoint, mmproj: Path | None = None) -> bool:
    """Goes by names alone, and opens no file of the model."""
    if mmproj:
        return True
    if checkpoint.convention == "gguf":
        return has_mmproj(checkpoint)
    return (
        isinstance(checkpoint.config.get("vision_config"), dict)
        and checkpoint.architecture in known_architectures("hf", TOWERS)
        # Some fine-tunes for text keep the tower's config and drop its weights.
        and (not checkpoint.tensors or any("vision" in name or "visual" in name for name in checkpoint.tensors))
    )


def open_tower(
    checkpoint: Checkpoint,
    spec: ModelSpec,
    *,
    weights: str = "auto",
    on_gpu: bool = False,
    download: bool = True,
    mmproj: Path | None = None,
) -> Tower:
    """`spec` and `weights` are the decoder's. A tower is small beside it, and so is never narrowed below 8 bits."""
    files = open_vision(checkpoint, mmproj=mmproj, download=download)
    own = resolve_tower(files.convention, files.architecture, files.config, files.tensors)
    refuse_unsupported_storage(files)
    config, decoder = own.config, spec.config
    trained_for = files.config.get("clip.vision.projection_dim") or decoder.width
    if trained_for != decoder.width or (files.tensors and len(config.deepstack_layers) != decoder.deepstack_inputs):
        raise ModelError(f"The vision tower {files.name} was not made for {checkpoint.name}. Use the model's own.")

    tensors = TowerTensors(own, files.tensors, files.quantization.spare_tensors if files.quantization else ())
    segments = record_segments(config, tensors, decoder.width, attention_parts=1 if on_gpu else config.kv_heads)
    positions, roles = tensors.position_table(), ("merged_bias", "merged_scale") if config.standardize else ()
    standardization = tuple(tensors.weight(role, None, config.width) for role in roles)
    tensors.check()

    settings = ModelSettings(source=files.name, weights=weights if weights in FLOAT_TYPES else "auto")
    precision = choose_precision(_as_one_graph(segments), settings, "BF16" if on_gpu else "Q8", files.quantization)
    piece_rows = _GPU_PIECE_ROWS if on_gpu else _CPU_PIECE_ROWS
    stored_in = sorted({repr(each.file) for each in files.tensors.values() if isinstance(each, FileTensor)})
    fingerprint = repr((config, stored_in, [each.dtype for each in precision.encodings.values()]))
    encodings, dtype = precision.encodings, precision.label
    # Only x86 multiplies 16-bit integers faster than floats.
    key_dtype = "F32" if weights == "F32" else "Q16" if not on_gpu and platform.machine() == "x86_64" else "F16"
    found = segments, positions, standardization
    return Tower(config, decoder, *found, encodings, dtype, key_dtype, piece_rows, on_gpu, fingerprint + key_dtype)


def _as_one_graph(segments: Segments) -> Graph:
    return Graph(1, ops=[op for segment in segments.all() for op in segment.graph.ops])
