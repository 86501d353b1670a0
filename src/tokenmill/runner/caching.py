"""A loaded model's cache: its manager, its tier on disk, and what its blocks come to in bytes."""

import platform
from collections import Counter, defaultdict
from importlib import metadata

from tokenmill.cache import CacheManager
from tokenmill.cache.block_files import BlockFiles
from tokenmill.cache.disk import DiskTier
from tokenmill.runner.fingerprint import digest, weights_digest
from tokenmill.runner.hardware import LoadedModel
from tokenmill.scheduler import Sequence


class ModelCache:
    def __init__(self, model: LoadedModel) -> None:
        blueprint, settings = model.blueprint, model.blueprint.settings
        self._block_bytes, self.disk = blueprint.block_bytes, None
        if settings.cache_dir and not blueprint.is_encoder_decoder:
            files = BlockFiles(settings.cache_dir, int(settings.cache_dir_gib * 2**30))
            self.disk = DiskTier(files, model.runner, _salt(model))
        self.manager = CacheManager(
            blueprint.graph.cache_groups, model.pools, has_encoder=blueprint.is_encoder_decoder, disk=self.disk
        )

    def usage(self) -> dict[str, dict[str, int]]:
        """Gives the bytes of each kind of cache, as EngineSnapshot.cache_bytes describes them."""
        usage = defaultdict[str, Counter[str]](Counter)
        for pools, size in zip(self.manager.pools, self._block_bytes, strict=True):
            main, swap = pools.main, pools.swap
            blocks = {"live": main.num_used, "cached": main.num_idle, "capacity": main.size, "swapped": swap.num_used}
            usage[pools.group.kind].update({state: count * size for state, count in blocks.items()})
        return {kind: dict(states) for kind, states in usage.items()}

    def bytes_read(self, sequence: Sequence) -> int:
        """Gives how much of the cache a decoding step reads for this sequence."""
        return self.manager.bytes_read(sequence.allocation, sequence.computed, self._block_bytes)


def _salt(model: LoadedModel) -> bytes:
    """Stands for everything besides the tokens that decides a block's bits."""
    blueprint = model.blueprint
    libraries = ("numpy", "torch", "triton") if blueprint.on_gpu else ("numpy",)
    return digest(
        weights_digest(blueprint),
        blueprint.max_context,
        [(shard.device.kind, shard.kv_cache, shard.graph.cache_groups) for shard in blueprint.shards],
        [(each.instruction_set, each.hardware if blueprint.on_gpu else None) for each in model.facts()],
        [platform.libc_ver(), *map(metadata.version, libraries)],  # They compute the rotary angles, among others.
    )
