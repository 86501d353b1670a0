"""Names documents for the people who read an answer."""

import re
from collections import Counter
from collections.abc import Iterable

_ABSOLUTE = re.compile(r"/|~/|[A-Za-z]:[\\/]|\\\\")
_SEPARATOR = re.compile(r"[\\/]+")
_HOME = re.compile(r"^/root/|^.*?[\\/](?:homes?\d*|users|documents and settings)[\\/][^\\/]+[\\/]", re.IGNORECASE)


def names_of(document_ids: Iterable[str]) -> dict[str, str]:
    """Returns a name for each id. An id that is an absolute path gives only its file's name, and any other is its name.

    Files of the same name get as many folders as tell them apart, but none from a home folder upwards.
    """
    parts = {
        id_: _SEPARATOR.split(_HOME.sub("", id_).strip("\\/")) if _ABSOLUTE.match(id_) else [id_]
        for id_ in document_ids
    }
    names = {id_: own[-1] or id_ for id_, own in parts.items()}
    for depth in range(2, max(map(len, parts.values()), default=0) + 1):
        uses = Counter(names.values())
        if len(uses) == len(names):
            break
        names |= {id_: "/".join(parts[id_][-depth:]) for id_, name in names.items() if uses[name] > 1}
    return names
