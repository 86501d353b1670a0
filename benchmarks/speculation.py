"""What speculative decoding gains where answers quote their prompts, and what it costs where they do not.

    python benchmarks/speculation.py SmolLM2-1.7B-Q4_0.gguf [--draft SmolLM2-135M.gguf]

The model is loaded twice, with and without drafts, and the two take turns. Their tokens must be equal.
"""

import argparse
import json
from contextlib import closing

from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.llm.conversation import Conversation
from tokenmill.llm.host import ModelHost
from tokenmill.llm.request import Request
from tokenmill.text.structure.tools import parse_tools
from tokenmill.types.sampling import SamplingParams

LETTER = (
    "Thank you for you're message about the late delivery. The parcel left our warehouse on Monday, but the carrier "
    "could not recieve it at the depot because of the storm. We have sent a second parcel today, and it should arive "
    "by Friday. If the first one turns up as well, please keep it or hand it to the driver. Their is no extra charge."
)
CODE = '''def average_latency(recs, skip=0):
    """The mean time of the finished requests, in seconds."""
    done = [r for r in recs[skip:] if r.finish_reason == "stop"]
    if not done:
        raise ValueError("no request has finished")
    total = sum(r.ended - r.started for r in done)
    return total / len(done)'''
NOTICE = (
    "The library reopens on the third of March after its roof was repaired. Visitors must leave large bags in the "
    "lockers by the entrance. The reading room on the first floor has new lamps. Children under eight must be "
    "accompanied by an adult at all times. Borrowed books must be returned within three weeks. The cafe is cash only."
)
LOG = """09:14:02 INFO scheduler started with 4 workers
09:14:09 ERROR could not open /srv/data/orders.db: permission denied
09:14:10 INFO retrying in 5 seconds
09:14:15 ERROR connection to payment gateway timed out after 3000 ms
09:14:21 INFO 128 orders exported"""
TOPICS = (
    "a lighthouse",
    "baking bread",
    "why the sky is blue",
    "a first day at work",
    "chess",
    "autumn",
    "bees",
    "rain",
)
TOOLS = {
    "read_file": ["path"],
    "search": ["pattern", "folder"],
    "replace_in_file": ["path", "old_text", "new_text"],
    "run_tests": ["path"],
}
TASK = (
    "The test in tests/test_latency.py fails. Read it and src/stats/latency.py, fix the code, and run the test again."
)
TEST = "def test_skipping():\n    assert average_latency(RECORDS, skip=1) == 2.0"
FAULT, FIX = "done = [r for r in recs if", "done = [r for r in recs[skip:] if"
LOOP = [  # Each step has the tool that was called, its arguments and its result.
    ("read_file", ["tests/test_latency.py"], TEST),
    ("read_file", ["src/stats/latency.py"], CODE.replace(FIX, FAULT)),
    ("run_tests", ["tests/test_latency.py"], "FAILED test_skipping: 3.0 != 2.0"),
    ("search", ["average_latency", "src"], "src/stats/latency.py:1\nsrc/stats/report.py:14"),
    ("replace_in_file", ["src/stats/latency.py", FAULT, FIX], "Replaced 1 place."),
    ("run_tests", ["tests/test_latency.py"], "1 passed"),
]


def chats(*prompts):
    """These run together, as one batch."""
    return [[Conversation([{"role": "user", "content": prompt}]) for prompt in prompts]]


def tool_loop():
    """The model writes a call of its own at each step, and the next step goes on from the call in LOOP."""
    functions = []
    for name, parameters in TOOLS.items():
        properties = {parameter: {"type": "string"} for parameter in parameters}
        schema = {"type": "object", "properties": properties, "required": parameters}
        functions.append({"type": "function", "function": {"name": name, "parameters": schema}})
    tools = parse_tools(functions, "required", parallel=False)
    messages, batches = [{"role": "user", "content": TASK}], []
    for number, (name, values, result) in enumerate(LOOP):
        batches.append([Conversation(list(messages), tools)])
        function = {"name": name, "arguments": json.dumps(dict(zip(TOOLS[name], values, strict=True)))}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return batches


WORKLOADS = {  # Each has batches that run one after the other, and their temperature.
    "Editing: fix a letter's spelling": (chats(f"Correct the spelling, and give the whole text:\n\n{LETTER}"), 0),
    "Editing: rename a variable": (chats(f"Rename recs to records, and give the whole function:\n\n{CODE}"), 0),
    "Extraction: a notice's rules": (chats(f"{NOTICE}\n\nCopy each sentence that contains 'must', word for word."), 0),
    "Extraction: log lines to JSON": (chats(f"{LOG}\n\nGive the ERROR lines as a JSON list with time and message."), 0),
    "Tool loop": (tool_loop(), 0),
    "Free writing, sampled": (chats("Write a story about a lighthouse keeper's last winter."), 0.8),
    "Free writing, 8 users": (chats(*(f"Write a few paragraphs about {topic}." for topic in TOPICS)), 0.8),
}


def answer(model, batches, temperature, max_tokens):
    """Gives the decode rate, the tokens, and how many were drafted and accepted."""
    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=1)
    caller = object()  # The same caller as in the last round would get that round's answers as drafts.
    tokens, progress, decoded, seconds = [], [], 0, 0.0
    for batch in batches:
        requests = [Request(model, conversation, params) for conversation in batch]
        for request in requests:
            request.client = caller
            request.submit()
        tokens += [request.completions()[0].token_ids for request in requests]
        progress += (latest := [request.choices[0] for request in requests])
        start = max(each.timeline.tokens[0] for each in latest)
        later = [time for each in latest for time in each.timeline.tokens if time > start]
        decoded, seconds = decoded + len(later), seconds + max(later) - start
    counts = sum(each.drafted_tokens for each in progress), sum(each.accepted_tokens for each in progress)
    return decoded / seconds, tokens, counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--draft", default="ngram")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=100)
    parser.add_argument("--only", default="", help="the workloads whose names begin so")
    args = parser.parse_args()

    drafts = {"plain": "none", "drafting": args.draft}
    models = tuple(ModelSettings(source=args.model, name=n, draft=d, kv_cache_tokens=2048) for n, d in drafts.items())
    print("| Workload | Plain, tokens/s | Drafting | Ratio (range) | Drafted | Accepted |\n|---|---|---|---|---|---|")
    with closing(ModelHost(Settings(models=models))) as host:
        for name, (batches, temperature) in WORKLOADS.items():
            if not name.startswith(args.only):
                continue
            rounds = []
            for number in range(args.rounds):
                order = sorted(drafts, reverse=number % 2 == 0)
                found = {each: answer(host.models[each], batches, temperature, args.max_tokens) for each in order}
                (plain, expected, _), (drafting, tokens, counts) = found["plain"], found["drafting"]
                if tokens != expected:
                    raise SystemExit(f"{name}: drafting changed the answer.")
                rounds.append((drafting / plain, plain, drafting, *counts))
            ratio, plain, drafting, drafted, accepted = sorted(rounds)[(len(rounds) - 1) // 2]
            spread = f"{ratio:.2f} ({min(rounds)[0]:.2f} to {max(rounds)[0]:.2f})"
            print(f"| {name} | {plain:.1f} | {drafting:.1f} | {spread} | {drafted} | {accepted} |", flush=True)


if __name__ == "__main__":
    main()
