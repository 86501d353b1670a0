"""KL divergence from transformers in float32, of Tokenmill on each instruction set and of llama.cpp, on one file.

    python benchmarks/divergence.py MODEL.gguf wiki.test.raw XQUAD_FOLDER

The text is equal parts of English prose, Chinese prose, Python and chats. XQUAD_FOLDER is laid out as for
search_recall.py. Every engine gets the same token ids, and is scored at every position over the whole vocabulary.
llama.cpp runs through the package llama-cpp-python. Nothing is timed, so the machine need not be quiet.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from tokenmill import _native
from tokenmill.cache import CacheManager
from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.runner.hardware import Hardware
from tokenmill.runner.preflight import fetch_weights, preview
from tokenmill.runner.scoring import score

KINDS = ("English", "Chinese", "Python", "Chats")
WINDOW_TOKENS = 256
PEER = "llama.cpp"

# Gives the logits of each window, as [WINDOW_TOKENS - 1, vocabulary].
Engine = Callable[[argparse.Namespace, np.ndarray], Iterator[np.ndarray]]


def read_lines(file: Path) -> list[dict[str, str]]:
    return [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]


def make_windows(args: argparse.Namespace) -> np.ndarray:
    """Gives [kind * window, token]. The windows of a kind are spread evenly over its text."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.model)

    def spread(text: str) -> list[str]:
        step = len(text) // args.windows
        return [text[index * step :][: 16 * WINDOW_TOKENS] for index in range(args.windows)]

    def chat(questions: list[dict[str, str]]) -> str:
        roles = {"user": "question", "assistant": "answer"}
        messages = [{"role": role, "content": each[key]} for each in questions[:40] for role, key in roles.items()]
        return tokenizer.apply_chat_template(messages, tokenize=False)

    questions = read_lines(args.xquad / "questions.en.jsonl")
    texts = [
        *spread(args.wikitext.read_text(encoding="utf-8")),
        *spread("\n\n".join(each["text"] for each in read_lines(args.xquad / "documents.zh.jsonl"))),
        *spread(Path(argparse.__file__).read_text(encoding="utf-8")),
        *(chat(questions[index :: args.windows]) for index in range(args.windows)),
    ]
    return np.array([tokenizer.encode(text, add_special_tokens=False)[:WINDOW_TOKENS] for text in texts])


def run_transformers(args: argparse.Namespace, windows: np.ndarray) -> Iterator[np.ndarray]:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(args.threads)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).requires_grad_(False)
    for window in windows:
        yield model(torch.tensor(window[None, :-1])).logits[0].numpy()


def run_llama_cpp(args: argparse.Namespace, windows: np.ndarray) -> Iterator[np.ndarray]:
    from llama_cpp import Llama

    threads = {"n_threads": args.threads, "n_threads_batch": args.threads}
    model = Llama(str(args.gguf), n_ctx=WINDOW_TOKENS, logits_all=True, flash_attn=True, verbose=False, **threads)
    for window in windows:
        model.reset()
        model.eval(window[:-1].tolist())
        yield model.scores[: WINDOW_TOKENS - 1]


def run_tokenmill(isa: str, args: argparse.Namespace, windows: np.ndarray) -> Iterator[np.ndarray]:
    os.environ["TOKENMILL_ISA"] = isa
    settings = ModelSettings(source=str(args.gguf), kv_cache_tokens=WINDOW_TOKENS, swap_tokens=0, max_concurrent=1)
    with closing(Hardware(args.threads)) as hardware:
        (model,) = hardware.load(fetch_weights([preview(settings, Settings(models=(settings,)).devices)]))
        cache = CacheManager(model.blueprint.graph.cache_groups, model.pools)
        for window in windows:
            chunks = score(model.runner, cache, window.tolist(), keep_logits=True)
            yield np.concatenate([chunk.logits.copy() for chunk in chunks])


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def compare(engine: Engine, args: argparse.Namespace, windows: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Gives [2, window, position]: the divergence in nats, and whether the likeliest tokens are the same."""
    rows = []
    for expected, found in zip(reference, engine(args, windows), strict=True):
        p, q = log_softmax(expected), log_softmax(found)
        rows.append([(np.exp(p) * (p - q)).sum(1), p.argmax(1) == q.argmax(1)])
    return np.stack(rows, axis=1)


def kept(file: Path, compute: Callable[[], object]) -> np.ndarray:
    if not file.exists():
        np.save(file, compute())
    return np.load(file, mmap_mode="r")


def ratio_to_peer(ours: np.ndarray, peers: np.ndarray) -> str:
    """The 95% interval comes from resampling whole windows, because a window's positions are not independent."""
    picks = np.random.default_rng(0).integers(len(ours), size=(2000, len(ours)))
    low, high = np.percentile(ours.sum(1)[picks].sum(1) / peers.sum(1)[picks].sum(1), [2.5, 97.5])
    return f"{ours.sum() / peers.sum():.2f} ({low:.2f} to {high:.2f})"


def report(args: argparse.Namespace, folder: Path) -> None:
    windows = kept(folder / "windows.npy", lambda: make_windows(args))
    reference = kept(folder / "transformers.npy", lambda: list(run_transformers(args, windows)))
    print("Mean KL, millinats", *KINDS, "All", "Same likeliest token", f"Times {PEER}", sep="\t")
    peers = None
    for name in args.engines:
        engine = run_llama_cpp if name == PEER else partial(run_tokenmill, name)
        divergences, agreements = kept(folder / f"{name}.npy", partial(compare, engine, args, windows, reference))
        peers = divergences if name == PEER else peers
        means = [f"{1000 * part.mean():.2f}" for part in (*np.split(divergences, len(KINDS)), divergences)]
        ratio = "" if peers is None else ratio_to_peer(divergences, peers)
        print(name, *means, f"{agreements.mean():.1%}", ratio, sep="\t", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("wikitext", type=Path)
    parser.add_argument("xquad", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="what the file was made from")
    parser.add_argument("--engines", nargs="*", default=[PEER, *_native.instruction_sets()])
    parser.add_argument("--windows", type=int, default=4, help="of each kind of text")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="a folder for each engine's results; those already there are reused")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        report(args, folder)


if __name__ == "__main__":
    main()
