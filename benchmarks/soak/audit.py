"""What must hold once the traffic has stopped. Each check is a name, what was found, and whether that is right."""

import json
import statistics
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families
from traffic import METERED_PER_MINUTE, MODELS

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
        self.tokens_by_key = Counter()
        self.tokens_by_model = Counter()
        self.errors = []
        with path.open() as lines:
            for event in (json.loads(line) for line in lines if line.endswith("\n")):
                if event["level"] == "ERROR" and "prority" not in json.dumps(event):  # That mistake is made on purpose.
                    self.errors.append(event)
                if event["logger"] == "tokenmill.requests":
                    self.outcomes[event["outcome"]] += 1
                    self.output_tokens[event["id"]] = event["output_tokens"]
                    self.tokens_by_key[event.get("key_name")] += event["output_tokens"]
                    self.tokens_by_model[event.get("model_name")] += event["output_tokens"]


def checks(traffic, metrics, log, resident_bytes, minutes):
    seeded, refused = traffic.ends["seeded", "answered"], log.outcomes["overload"]
    yield "Seeded answers compared", f"{seeded:,}", seeded > 0
    yield "Refused for overload", f"{refused:,}", refused > 0
    for name, kind in (("Reloads", "reload"), ("Loads on demand", "on-demand")):
        yield name, f"{traffic.ends[kind, 'answered']:,}", traffic.ends[kind, "answered"] > 0
    passed = traffic.ends["metered", "answered"] + traffic.ends["metered", "queue_full"]
    most = METERED_PER_MINUTE * (1 + int(minutes))
    yield "Requests within the metered key's limit", f"{passed:,} of at most {most:,}", passed <= most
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
    # The engine counts from zero for a model that is loaded again, and only the second never is.
    counted = metrics.total("vllm:generation_tokens_total", model_name=MODELS[1])
    yield _same("Tokens of the second model, logged and counted", log.tokens_by_model[MODELS[1]], counted)
    for key in ("sales", "legal", "nightly"):
        counted = metrics.total("tokenmill_key_output_tokens_total", key_name=key)
        yield _same(f"Tokens logged for `{key}`, and its usage", log.tokens_by_key[key], counted)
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
