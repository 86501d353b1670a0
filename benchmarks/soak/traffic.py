"""The requests of a soak, and what each must get."""

import asyncio
import random
import time
from collections import Counter
from itertools import count

from wire import ask, hang_up, message

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MODELS = ("first", "second")
ON_DEMAND = "spare"  # It is a second copy of the first model.
MAX_CONTEXT = 512
ADMIN = "admin"
METERED_PER_MINUTE = 5
# Each key's secret is its name.
KEYS = {
    "sales": {"group": "office"},
    "legal": {"group": "office"},
    "nightly": {"priority": "batch"},
    "metered": {"requests_per_minute": METERED_PER_MINUTE},
}

_MAX_OPEN = 256  # requests that the client keeps open; it sends fewer than planned rather than more than this
_STORED_DOCUMENTS = 20
_BUSY_KEYS = ("sales", "sales", "legal", "nightly")
_WORDS = "the river carries silt from distant mountains to a wide delta where farmers grow rice after heavy rain"
_SCHEMA = {"type": "object", "properties": {"crop": {"type": "string"}}, "required": ["crop"]}
_MALFORMED = [
    ("invalid_json", b'{"prompt": "Hi'),
    ("invalid_json", b"[" * 10_000),
    ("invalid_json", b'{"prompt": "\xff"}'),
    ("invalid_request", {"prompt": "Hi", "temperature": "warm"}),
    ("invalid_request", {"prompt": [10**9]}),
    ("model_not_found", {"prompt": "Hi", "model": "third"}),
    ("context_length_exceeded", {"prompt": "word " * 2 * MAX_CONTEXT}),
]


class Traffic:
    def __init__(self, port):
        self.ends = Counter()  # by the kind of request and how it ended
        self.faults = Counter()  # by description
        self.recordable = 0  # requests that must each leave one record
        self.output_tokens = {}  # of each answer, by its request's id
        self.port = port
        self._chance = random.Random(0)
        self._known = []  # requests, and the idle server's answers to them

    async def learn_answers(self, how_many):
        for number in range(how_many):
            path, body = self._request(number)
            reply = await self._ask(path, body)
            if reply.error_code:
                raise SystemExit(f"The idle server refused {body}: {reply.documents}")
            self._known.append((path, body, reply.texts))
        await self._store_and_search(0)

    async def measure_capacity(self, seconds, clients):
        """Answers per second, for clients that each wait for one before they ask again."""
        started, before = time.monotonic(), len(self.output_tokens)

        async def keep_busy():
            while time.monotonic() < started + seconds:
                await self._chance.choice([self._seeded, self._fresh])()

        await asyncio.gather(*(keep_busy() for _ in range(clients)))
        return (len(self.output_tokens) - before) / (time.monotonic() - started)

    async def run(self, seconds, valid_per_s):
        """Poisson arrivals, whatever the server does. Gives the rate of valid requests that was reached."""
        shares = {self._seeded: 0.4, self._fresh: 0.4, self._leaving: 0.2, self._malformed: 0.1, self._not_http: 0.02}
        shares[self._metered] = 0.02
        room, sent = asyncio.Semaphore(_MAX_OPEN), 0
        started = due = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._ingest_until(started + seconds))
            while time.monotonic() < started + seconds:
                await room.acquire()
                (kind,) = self._chance.choices(list(shares), list(shares.values()))
                sent += kind not in (self._malformed, self._not_http, self._metered)
                tasks.create_task(self.noting_faults(kind())).add_done_callback(lambda _: room.release())
                due += self._chance.expovariate(valid_per_s * sum(shares.values()))
                await asyncio.sleep(due - time.monotonic())
        return sent / seconds

    async def noting_faults(self, attempt):
        try:
            await attempt
        except Exception as error:  # a reset, a cut reply or no reply at all
            self.faults[f"{attempt.__name__} got neither an answer nor an error: {error!r:.200}"] += 1

    def _request(self, number):
        """Half of the prompts open alike, for the prefix cache. Only the first model needs a chat template."""
        text = f"{_WORDS} " * 3 * self._chance.randint(0, 1) + self._text(self._chance.randint(3, 150))
        body = {"seed": number, "temperature": number % 3 * 0.4, "max_tokens": self._chance.randint(8, 96)}
        if number % 2:
            return COMPLETIONS, {**body, "model": MODELS[1], "prompt": text, "n": 1 + (number % 8 == 3)}
        if number % 8 == 2:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "crop", "schema": _SCHEMA}}
        return CHAT, {**body, "model": MODELS[0], "messages": [{"role": "user", "content": text}]}

    def _text(self, words):
        return " ".join(self._chance.choices(_WORDS.split(), k=words))

    def _in_either_form(self, body):
        return self._chance.choice([body, {**body, "stream": True, "stream_options": {"include_usage": True}}])

    async def _ask(self, path, body, secret=None):
        self.recordable += 1
        reply = await ask(self.port, message(path, body, secret or self._chance.choice(_BUSY_KEYS)))
        if not reply.error_code:
            self.output_tokens[reply.request_id] = reply.output_tokens
        return reply

    def expect(self, kind, reply, *accepted):
        end = reply.error_code or "answered"
        self.ends[kind, end] += 1
        if end not in accepted:
            self.faults[f"A {kind} request ended in {reply.status} {end}."] += 1
        return end

    async def _seeded(self):
        path, body, texts = self._chance.choice(self._known)
        reply = await self._ask(path, self._in_either_form(body))
        if self.expect("seeded", reply, "answered", "queue_full") == "answered" and reply.texts != texts:
            self.faults[f"Seed {body['seed']} gave {reply.texts}, but {texts} on the idle server."] += 1

    async def visit(self, secret, accepted):
        """Asks the model that loads on demand, whose answer must be the first model's."""
        path, body, texts = self._chance.choice([known for known in self._known if known[0] == CHAT])
        reply = await self._ask(path, self._in_either_form({**body, "model": ON_DEMAND}), secret)
        if self.expect("on-demand", reply, accepted) == "answered" and reply.texts != texts:
            self.faults[f"Seed {body['seed']} gave {reply.texts} after a load, but {texts} at first."] += 1

    async def _metered(self):
        reply = await self._ask(*self._request(self._chance.getrandbits(32)), "metered")
        self.expect("metered", reply, "answered", "queue_full", "rate_limit_exceeded")

    async def _fresh(self):
        path, body = self._request(self._chance.getrandbits(32))
        self.expect("fresh", await self._ask(path, self._in_either_form(body)), "answered", "queue_full")

    async def _leaving(self):
        path, body = self._request(self._chance.getrandbits(32))
        request = message(path, self._in_either_form(body), self._chance.choice(_BUSY_KEYS))
        self.recordable += 1
        await hang_up(self.port, self._chance.choice([request] * 3 + [request[:-5]]), 10 ** self._chance.uniform(-3, 1))
        self.ends["leaving", "hung up"] += 1

    async def _malformed(self):
        code, body = self._chance.choice(_MALFORMED)
        self.expect("malformed", await self._ask(COMPLETIONS, body), code)

    async def _not_http(self):
        self.expect("malformed", await ask(self.port, b"\0" + self._chance.randbytes(200)), "invalid_http")

    async def _ingest_until(self, deadline):
        for number in count(1):
            await self.noting_faults(self._store_and_search(number))
            if time.monotonic() > deadline:
                return
            await asyncio.sleep(1)

    async def _store_and_search(self, number):
        """Replaces one of a few documents, so that the store's size stays level, and finds it by a word of its own."""
        name, word = f"document-{number % _STORED_DOCUMENTS}", f"marker{number}"
        document = {"text": f"{word}. " + ". ".join(self._text(20) for _ in range(15))}
        self.expect(
            "ingest", await ask(self.port, message(f"/v1/documents/{name}", document, ADMIN, "PUT")), "answered"
        )
        reply = await ask(self.port, message("/v1/search", {"query": word, "mode": "keyword"}, "sales"))
        found = [hit["document_id"] for hit in reply.documents[0].get("hits", [])]
        if self.expect("search", reply, "answered") == "answered" and name not in found:
            self.faults["A document that had just been stored was not found."] += 1
