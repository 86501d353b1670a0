"""Writes a report's files into its folder."""

import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path

from tokenmill.bench.report.charts import Chart
from tokenmill.bench.results import RESULTS_FILE
from tokenmill.errors import SettingsError

PAGE_FILE = "report.html"
COMPARISON_FILE = "comparison.json"


class Folder:
    """Checks the folder before the work starts, so that an hour's run does not end in "permission denied"."""

    def __init__(self, path: Path | None, default_prefix: str, *, overwrite: bool) -> None:
        self.path = path or Path(f"{default_prefix}-{datetime.now():%Y%m%d-%H%M%S}")
        existing = next(each for each in (self.path, *self.path.absolute().parents) if os.path.lexists(each))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise SettingsError(f"Cannot write the report: {existing} is not a folder open to writing. Change --out.")
        if not overwrite and any((self.path / name).exists() for name in (RESULTS_FILE, COMPARISON_FILE, PAGE_FILE)):
            raise SettingsError(f"{self.path} already holds a report. Choose another --out, or add --overwrite.")

    def write(self, files: Mapping[str, str | bytes]) -> None:
        """Replaces each file in one step, so that a crash leaves the old one or the new one, never a part."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                partial = self.path / f".{name}.partial"
                try:
                    with partial.open("wb") as file:
                        file.write(content.encode(errors="replace") if isinstance(content, str) else content)
                        file.flush()
                        os.fsync(file.fileno())
                    partial.replace(self.path / name)
                finally:
                    partial.unlink(missing_ok=True)
        except OSError as error:
            raise SettingsError(f"Cannot write the report in {self.path}: {error.strerror}.") from None

    def write_images(self, charts: Sequence[Chart]) -> None:
        from tokenmill.bench.report.images import draw_images  # matplotlib takes a second to import.

        for chart in charts:
            self.write(draw_images(chart))
