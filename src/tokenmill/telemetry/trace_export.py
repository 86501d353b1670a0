"""Writes the history's requests as a trace in Mooncake's layout: times, lengths and shared prefixes, but no text."""

import json
import sqlite3
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple, TextIO

from tokenmill.ops.cache import BLOCK_TOKENS
from tokenmill.telemetry.prefix_hashes import HASHED_BLOCK_TOKENS, unpack_prefix_hashes

TRACE_VERSION = 1
_REMEMBERED_REQUESTS = 100_000  # A conversation that pauses for longer than these take counts as a new one.


@dataclass
class Exported:
    by_model: Counter[str] = field(default_factory=Counter)  # This counts the lines.
    without_prefixes: int = 0
    unanswered: int = 0


def export_trace(
    history: sqlite3.Connection, out: TextIO, *, model_name: str | None, since_unix: float, until_unix: float
) -> Exported:
    """Writes a line for each choice of each request for text, in order of arrival.

    A request that the server was too busy for is traffic too, so it is kept, with an answer of the mean length.
    """
    columns = {name for _, name, *_ in history.execute("PRAGMA table_info(requests)")}
    # Older formats lack these two columns.
    choices = "choices" if "choices" in columns else "1"
    hashes = "prefix_hashes" if "prefix_hashes" in columns else "NULL"
    # Only a request for text has a sampler, and only once the engine has accepted it.
    chosen = (
        f"FROM requests WHERE (sampler IS NOT NULL OR {hashes} IS NOT NULL) AND outcome != 'validation' "
        "AND started_unix >= :since AND started_unix < :until AND (:model IS NULL OR model_name = :model)"
    )
    scope = {"model": model_name, "since": since_unix, "until": until_unix}
    answers = f"SELECT avg(output_tokens * 1.0 / {choices}) {chosen} AND outcome = 'ok'"
    usual_tokens = round(history.execute(answers, scope).fetchone()[0] or 1)
    rows = history.execute(
        f"SELECT model_name, started_unix, prompt_tokens, output_tokens, cached_tokens, max_tokens, outcome, "
        f"{choices}, {hashes} {chosen} ORDER BY started_unix",
        scope,
    )
    exported, first_unix, conversations = Exported(), None, _Conversations()
    for model, started_unix, prompt_tokens, output_tokens, cached_tokens, max_tokens, outcome, count, packed in rows:
        first_unix = first_unix or started_unix
        input_length, hash_ids = unpack_prefix_hashes(packed) if packed else (prompt_tokens // count, [])
        is_unanswered = not output_tokens and outcome != "ok"
        output_length = min(usual_tokens, max_tokens or usual_tokens) if is_unanswered else output_tokens / count
        line = {
            "timestamp": round((started_unix - first_unix) * 1000),
            "input_length": input_length,
            "output_length": round(output_length),
            "hash_ids": hash_ids,
            "block_size": HASHED_BLOCK_TOKENS,
        }
        if hash_ids and count == 1:
            parent = conversations.add(hash_ids, input_length, cached_tokens or 0, output_tokens or 0)
            line |= {"follows": parent} if parent else {}
        for _ in range(count):
            # A line of its own for the version would trip other readers of this layout.
            out.write(json.dumps(line if exported.by_model else line | {"tokenmill_trace": TRACE_VERSION}) + "\n")
            exported.by_model[model] += 1
        exported.without_prefixes += count * (not packed)
        exported.unanswered += count * is_unanswered
    return exported


class _Exchange(NamedTuple):
    last_hash_id: int
    prompt_tokens: int
    tokens: int  # This counts the answer too.


class _Conversations:
    """Finds the earlier request that a prompt quotes together with its answer, which hashes of prompts cannot show.

    A later turn has all the whole blocks of the turn before. So has any prompt with the same system prompt, though. It
    takes either a block that only this conversation has, or a cache hit that ends just where the earlier answer did.
    """

    def __init__(self) -> None:
        # A key is the hash of a prompt's last whole block or 0, and the cache hit that it takes as proof, if any.
        self._exchanges: OrderedDict[tuple[int, int | None], _Exchange] = OrderedDict()

    def add(self, hash_ids: list[int], prompt_tokens: int, cached_tokens: int, output_tokens: int) -> int | None:
        """Gives the last hash id of the request that this one follows."""
        whole = [0, *hash_ids[: prompt_tokens // HASHED_BLOCK_TOKENS]]
        earlier = (self._exchanges.get((block, hit)) for block in reversed(whole) for hit in (cached_tokens, None))
        parent = next((each for each in earlier if each and each.tokens < prompt_tokens), None)

        exchange = _Exchange(hash_ids[-1], prompt_tokens, prompt_tokens + output_tokens)
        hashed_tokens = (len(whole) - 1) * HASHED_BLOCK_TOKENS
        kept_tokens = (exchange.tokens - 1) // BLOCK_TOKENS * BLOCK_TOKENS  # The last token is never computed.
        if parent and hashed_tokens > parent.prompt_tokens:
            self._remember((whole[-1], None), exchange)
        elif parent or kept_tokens > prompt_tokens:
            self._remember((whole[-1], kept_tokens), exchange)
        return parent.last_hash_id if parent else None

    def _remember(self, key: tuple[int, int | None], exchange: _Exchange) -> None:
        self._exchanges[key] = exchange
        self._exchanges.move_to_end(key)
        if len(self._exchanges) > _REMEMBERED_REQUESTS:
            self._exchanges.popitem(last=False)
