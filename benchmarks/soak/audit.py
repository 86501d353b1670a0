"""What must hold once the traffic has stopped. Each check is a name, what was found, and whether that is right."""

import json
import statistics
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

MAX_MEMORY_GROWTH = 0.05


class Metrics:
    def __init__(self, text):
        self._samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def total(self, name, **labels):
        values = [each.value for each in self._samples if each.name == name and labels.items() <= each.labels.items()]
        if not values:
            raise LookupError(f"/metrics has no {name} with {labels}.")
        return sum(values)


class Log:
    def __init__(self, path):
        self.outcomes = Counter()
        self.output_tokens = {}  # by request id
        self.errors = []
        with path.open() as lines:
            for event in (json.loads(line) for line in lines if line.endswith("\n")):
                if event["level"] == "ERROR":
                    self.errors.append(event)
                if event["logger"] == "tokenmill.requests":
                    self.outcomes[event["outcome"]] += 1
                    self.output_tokens[event["id"]] = event["output_tokens"]


def checks(traffic, metrics, log, resident_bytes):
    seeded, refused = traffic.ends["seeded", "answered"], log.outcomes["overload"]
    yield "Seeded answers compared", f"{seeded:,}", seeded > 0
    yield "Refused for overload", f"{refused:,}", refused > 0
    yield _same("Wrong answers, and unclassified ends", sum(traffic.faults.values()), 0)
    yield _same("Errors in the log", len(log.errors), 0)
    for pool in ("gpu", "cpu"):
        yield _same(f"`{pool}_cache_usage_perc` at the end", metrics.total(f"vllm:{pool}_cache_usage_perc"), 0)
    yield from _reconciliation(traffic, metrics, log)
    yield _memory(resident_bytes)


def _reconciliation(traffic, metrics, log):
    counted = metrics.total("tokenmill_requests_total")
    yield _same("Requests sent, logged and counted", traffic.recordable, log.outcomes.total(), counted)
    for kind in ("validation", "overload"):
        counted = metrics.total("tokenmill_request_errors_total", error_class=kind)
        yield _same(f"Errors of {kind} logged and counted", log.outcomes[kind], counted)
    counted = metrics.total("tokenmill_clients_left_total")
    yield _same("Clients that left, logged and counted", log.outcomes["client_left"], counted)
    counted = metrics.total("vllm:generation_tokens_total")
    yield _same("Tokens logged and counted", sum(log.output_tokens.values()), counted)
    agreeing = sum(log.output_tokens.get(key) == tokens for key, tokens in traffic.output_tokens.items())
    yield _same("Answers, and records of the same length", len(traffic.output_tokens), agreeing)


def _memory(resident_bytes):
    """The first quarter is left out: pools and caches fill during it."""
    quarter = len(resident_bytes) // 4
    medians = [statistics.median(resident_bytes[part * quarter :][:quarter]) for part in (1, 2, 3)]
    found = ", ".join(f"{median / 2**20:.0f}" for median in medians)
    return "Resident MiB in the last three quarters", found, medians[-1] <= medians[0] * (1 + MAX_MEMORY_GROWTH)


def _same(name, *values):
    agree = len(set(values)) == 1
    return name, " and ".join(f"{value:,.10g}" for value in values[: 1 if agree else None]), agree
