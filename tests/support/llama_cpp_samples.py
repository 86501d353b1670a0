"""The chat templates, tokenizer samples and converter of llama.cpp, which scripts/fetch-samples downloads.

LLAMA_CPP_SOURCE names another tree instead, such as a newer checkout.
"""

import os
from pathlib import Path

from support.programs import skip_or_fail

SOURCE = Path(os.environ.get("LLAMA_CPP_SOURCE") or Path(__file__).parents[2] / ".tools" / "llama.cpp")
MODELS = SOURCE / "models"
TEMPLATES = sorted(MODELS.glob("templates/*.jinja"))


def require_samples():
    if not TEMPLATES:
        skip_or_fail(f"{SOURCE} lacks llama.cpp's samples; scripts/fetch-samples downloads them")
