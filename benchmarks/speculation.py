"""What speculative decoding gains where answers quote their prompts, and what it costs where they do not.

    python benchmarks/speculation.py SmolLM2-1.7B-Q4_0.gguf [--draft SmolLM2-135M.gguf]

The model is loaded twice, with and without drafts, and the two take turns. Their tokens must be equal.
"""

import argparse
import queue
from contextlib import closing

from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.llm.host import ModelHost
from tokenmill.types.request import Prompt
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
WORKLOADS = {  # the prompts that run together, and their temperature
    "Editing: fix a letter's spelling": ([f"Correct the spelling, and give the whole text:\n\n{LETTER}"], 0),
    "Editing: rename a variable": ([f"Rename recs to records, and give the whole function:\n\n{CODE}"], 0),
    "Extraction: a notice's rules": ([f"{NOTICE}\n\nCopy each sentence that contains 'must', word for word."], 0),
    "Extraction: log lines to JSON": ([f"{LOG}\n\nGive the ERROR lines as a JSON list with time and message."], 0),
    "Free writing, sampled": (["Write a story about a lighthouse keeper's last winter."], 0.8),
    "Free writing, 8 users": ([f"Write a few paragraphs about {topic}." for topic in TOPICS], 0.8),
}


def answer(model, prompts, temperature, max_tokens):
    """The decode rate, the tokens, and how many were drafted and accepted."""
    done, tokens, generations = queue.SimpleQueue(), [[] for _ in prompts], []
    for prompt, own in zip(prompts, tokens, strict=True):

        def on_output(output, own=own):
            own += output.token_ids
            if output.finish_reason:
                done.put(output)

        params = SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=1)
        ids = model.tokenizer.encode_chat([{"role": "user", "content": prompt}])
        generations.append(model.new_generation(Prompt(ids), params, on_output))
    for generation in generations:
        model.submit(generation)
    for _ in generations:
        if error := done.get().error:
            raise error
    progress = [generation.progress for generation in generations]
    start = max(each.timeline.tokens[0] for each in progress)
    later = [time for each in progress for time in each.timeline.tokens if time > start]
    counts = sum(each.drafted_tokens for each in progress), sum(each.accepted_tokens for each in progress)
    return len(later) / (max(later) - start), tokens, counts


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
        for name, (prompts, temperature) in WORKLOADS.items():
            if not name.startswith(args.only):
                continue
            rounds = []
            for number in range(args.rounds):
                order = sorted(drafts, reverse=number % 2 == 0)
                found = {each: answer(host.models[each], prompts, temperature, args.max_tokens) for each in order}
                (plain, expected, _), (drafting, tokens, counts) = found["plain"], found["drafting"]
                if tokens != expected:
                    raise SystemExit(f"{name}: drafting changed the answer.")
                rounds.append((drafting / plain, plain, drafting, *counts))
            ratio, plain, drafting, drafted, accepted = sorted(rounds)[(len(rounds) - 1) // 2]
            spread = f"{ratio:.2f} ({min(rounds)[0]:.2f} to {max(rounds)[0]:.2f})"
            print(f"| {name} | {plain:.1f} | {drafting:.1f} | {spread} | {drafted} | {accepted} |", flush=True)


if __name__ == "__main__":
    main()
