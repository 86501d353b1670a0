"""A CUDA graph for each bucket of rows: a decoding step's hundreds of launches would take longer than its work."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from tokenmill.backends.cuda.device import Queue, Work

INPUT_WORDS = 1 << 22  # 512 block tables of 128k tokens; a step with more goes without a graph


class Replays:
    """All graphs read the same inputs, work in the same pool of memory, and leave their result in the same place."""

    def __init__(self, queue: Queue, memory: torch.device, output_width: int) -> None:
        self._queue = queue
        self._output = torch.empty((0, output_width), device=memory)
        self._graphs: dict[tuple[int, bool], tuple[Work, Tensor]] = {}

    @cached_property
    def inputs(self) -> Tensor:
        """It is made at the first use, since a vision tower has dozens of runners that never replay."""
        return self._output.new_empty(INPUT_WORDS, dtype=torch.int32)

    def run(self, bucket: int, probed: bool, forward: Callable[[], Tensor]) -> Tensor:
        """`forward` must read its step from `inputs` alone. The result is valid until the next run."""
        if (bucket, probed) in self._graphs:
            replay, output = self._graphs[bucket, probed]
            replay()
            return output
        if len(self._output) < bucket:  # the graphs so far keep the smaller one
            self._output = self._output.new_empty((bucket, self._output.shape[1]))
        output = self._output[:bucket]
        output.copy_(forward())  # compiles, and does this step: capturing runs nothing
        self._graphs[bucket, probed] = self._queue.capture(lambda: output.copy_(forward())), output
        return output

    def clear(self) -> None:
        self._graphs.clear()
        self._queue.forget_captures()
