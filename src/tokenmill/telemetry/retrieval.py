"""Reports the timings of a model's answers from documents over a window."""

from tokenmill.telemetry.documents import RETRIEVAL_SIZES, Document
from tokenmill.telemetry.figures import MAX_REQUESTS, distribution
from tokenmill.telemetry.selection import Selection
from tokenmill.types.observation import RETRIEVAL_TIMINGS

_SIZES = (*RETRIEVAL_SIZES, "prompt_tokens", "cached_tokens", "output_tokens")
_COLUMNS = ", ".join([*_SIZES, *(f"json_extract(timings, '$.{name}.current') AS {name}" for name in RETRIEVAL_TIMINGS)])


def retrieval(selection: Selection) -> Document | None:
    """Returns the timings and sizes of the selected model's answers from documents, or None if it gave none."""
    answers = f"{selection.requests} AND outcome = 'ok' AND timings IS NOT NULL"
    newest_first = selection.columns(f"SELECT {_COLUMNS} FROM {answers} ORDER BY ended_unix DESC LIMIT {MAX_REQUESTS}")
    if not newest_first["overall"]:
        return None
    return {
        "model_name": selection.model_name,
        "requests": len(newest_first["overall"]),
        "timings": {
            name: {"current": newest_first[name][0], **distribution(newest_first[name], decimals=6)}
            for name in RETRIEVAL_TIMINGS
        },
        "workload": {name: distribution(newest_first[name]) for name in _SIZES},
    }
