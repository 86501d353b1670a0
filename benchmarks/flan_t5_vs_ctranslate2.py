"""Flan-T5 small, from texts to greedy answers, against CTranslate2 at the same precision and threads.

    pip install ctranslate2
    python benchmarks/flan_t5_vs_ctranslate2.py

Every answer has a fixed length, so both engines do the same work. The first run converts the model for CTranslate2.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from alternating import parse_arguments, print_head, race, texts
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tokenmill import LLM

MODEL = "google/flan-t5-small"
CONVERTED = Path(tempfile.gettempdir()) / "flan-t5-small-ctranslate2"
PRECISIONS = {"F32": "float32", "Q8": "int8"}
WORKLOADS = {  # the prompts, and the tokens in each answer
    "1 user, 30 words in, 48 tokens out": (texts(1, 30, 30), 48),
    "8 users, 20 to 60 words in, 24 tokens out": (texts(8, 20, 60), 24),
    "1 user, 350 words in, 16 tokens out": (texts(1, 350, 350), 16),
}


class CTranslate2:
    def __init__(self, compute_type, threads):
        sys.modules["torch"] = sys.modules["transformers"] = None  # only its converters use them, and they load slowly
        import ctranslate2

        self._translator = ctranslate2.Translator(str(CONVERTED), compute_type=compute_type, intra_threads=threads)
        self._tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))

    def generate(self, prompts, least_tokens, most_tokens):
        sources = [each.tokens for each in self._tokenizer.encode_batch(prompts)]
        results = self._translator.translate_batch(
            sources, beam_size=1, min_decoding_length=least_tokens, max_decoding_length=most_tokens
        )
        assert all(len(each.hypotheses[0]) >= least_tokens for each in results)
        return [self._tokenizer.decode(list(map(self._tokenizer.token_to_id, each.hypotheses[0]))) for each in results]


def convert():
    if not (CONVERTED / "model.bin").exists():
        converter = [sys.executable, "-c", "from ctranslate2.converters.transformers import main; main()"]
        subprocess.run([*converter, "--model", MODEL, "--output_dir", CONVERTED, "--force"], check=True)


def main():
    arguments = parse_arguments(__doc__)
    convert()
    print_head("CTranslate2", "tokens out/s")
    samples, probe = [], "translate English to German: The house is wonderful."
    for weights, compute_type in PRECISIONS.items():
        peer = CTranslate2(compute_type, arguments.threads)
        with LLM(
            MODEL, weights=weights, kv_cache="F32" if weights == "F32" else "F16", threads=arguments.threads
        ) as llm:
            for name, (prompts, tokens) in WORKLOADS.items():
                ours = partial(llm.generate, prompts, max_tokens=tokens, temperature=0, ignore_eos=True)
                theirs = partial(peer.generate, prompts, tokens, tokens)
                race(weights, name, len(prompts) * tokens, ours, theirs, arguments.rounds)
            answer = llm.generate(probe, max_tokens=20, temperature=0).text
            samples.append(f"{weights}: Tokenmill says {answer!r}, CTranslate2 {peer.generate([probe], 1, 20)[0]!r}")
    print("", *samples, sep="\n")


if __name__ == "__main__":
    main()
