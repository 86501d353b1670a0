"""Study mode: a log line for every step with its time by op, and optionally an excerpt of every op's output."""

import logging
from collections import defaultdict
from pathlib import Path

from tokenmill.errors import SettingsError
from tokenmill.ops.backend import OpTrace

_log = logging.getLogger("tokenmill.study")

MAX_DUMP_BYTES = 256 << 20


class Study:
    def __init__(self, model_name: str, tensor_dump: Path | None) -> None:
        self._model_name, self._dump = model_name, tensor_dump
        self._steps = 0
        try:
            if tensor_dump:
                tensor_dump.parent.mkdir(parents=True, exist_ok=True)
                tensor_dump.write_text("")
        except OSError as error:
            raise SettingsError(f"Cannot write the tensor dump {tensor_dump}: {error.strerror}.") from error

    def report(self, sequences: int, prompt_tokens: int, seconds: float, traces: list[OpTrace]) -> None:
        self._steps += 1
        by_op: defaultdict[str, float] = defaultdict(float)
        for trace in traces:
            by_op[trace.name] += trace.seconds
        _log.info(
            "%s step %d: %d sequences, %d prompt tokens, %.2f ms (%s)",
            *(self._model_name, self._steps, sequences, prompt_tokens, 1000 * seconds),
            ", ".join(f"{name} {1000 * spent:.2f}" for name, spent in by_op.items()),
            extra={"model_name": self._model_name},
        )
        if self._dump:
            self._append_excerpts(self._dump, [trace for trace in traces if len(trace.excerpt)])

    def _append_excerpts(self, path: Path, traces: list[OpTrace]) -> None:
        try:
            with path.open("a", encoding="utf-8") as dump:
                for index, trace in enumerate(traces):
                    values = " ".join(f"{value:.6g}" for value in trace.excerpt)
                    dump.write(f"{self._model_name}\tstep {self._steps}\top {index}\t{trace.name}\t{values}\n")
                reason = "it has reached its size limit" if dump.tell() > MAX_DUMP_BYTES else None
        except OSError as error:
            reason = error.strerror
        if reason:
            _log.warning("No more is written to %s: %s.", path, reason)
            self._dump = None
