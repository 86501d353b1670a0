"""Inferflow's ini files: small ones written for a test, and those that it ships."""

from pathlib import Path

import pytest

SHIPPED = Path(__file__).resolve().parents[3] / "shared" / "data" / "inferflow" / "bin"
needs_shipped_files = pytest.mark.skipif(not SHIPPED.is_dir(), reason=f"Inferflow's own files are not in {SHIPPED}")


def write_ini(path, sections):
    """`sections` maps each section's name to its keys."""
    lines = []
    for name, entries in sections.items():
        lines += [f"[{name}]", *(f"{key} = {value}" for key, value in entries.items())]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path
