"""all-MiniLM-L6-v2, from texts to normalised embeddings, against ONNX Runtime at the same precision and threads.

    pip install onnxruntime
    python benchmarks/embeddings_vs_onnxruntime.py

ONNX Runtime gets its texts sorted by length, in batches, as sentence-transformers would send them. The rows for
`auto`, which keeps some matrices in F16, are against its 8-bit model too.
"""

from functools import partial

import numpy as np
import onnxruntime
from alternating import parse_arguments, print_head, race, texts
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tokenmill import LLM

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
PRECISIONS = {"F32": "onnx/model.onnx", "Q8": "onnx/model_quantized.onnx", "auto": "onnx/model_quantized.onnx"}
BATCH_TOKENS = 512  # about; small batches waste less on padding, and stay in the processor's cache
WORKLOADS = {  # each is a list of calls
    "32 queries of 6 to 14 words, one by one": [[text] for text in texts(32, 6, 14)],
    "64 sentences of 10 to 40 words": [texts(64, 10, 40)],
    "8 passages of 150 to 220 words": [texts(8, 150, 220)],
}


class Onnx:
    def __init__(self, file, threads):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
        self._session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, file), options)
        self._tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self._tokenizer.enable_truncation(256)
        self._tokenizer.enable_padding()

    def embed(self, inputs):
        order = np.argsort([len(text) for text in inputs])
        batches = max(1, sum(text.count(" ") + 3 for text in inputs) // BATCH_TOKENS)
        vectors = np.empty((len(inputs), 384), np.float32)
        for batch in np.array_split(order, batches):
            encodings = self._tokenizer.encode_batch_fast([inputs[index] for index in batch])
            ids, mask = (
                np.array([each.ids for each in encodings]),
                np.array([each.attention_mask for each in encodings]),
            )
            feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
            vectors[batch] = (self._session.run(None, feed)[0] * mask[..., None].astype(np.float32)).sum(1)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def embed_all(engine, calls):
    return np.concatenate([engine.embed(inputs) for inputs in calls])


def main():
    arguments = parse_arguments(__doc__)
    print_head("ONNX Runtime", "texts/s")
    samples, probe = {}, [texts(8, 6, 100)]
    for weights, file in PRECISIONS.items():
        peer = Onnx(file, arguments.threads)
        with LLM(
            MODEL, weights=weights, kv_cache="F32" if weights == "F32" else "F16", threads=arguments.threads
        ) as llm:
            for name, calls in WORKLOADS.items():
                runs = (partial(embed_all, engine, calls) for engine in (llm, peer))
                race(weights, name, sum(map(len, calls)), *runs, arguments.rounds)
            samples |= {
                f"Tokenmill {weights}": embed_all(llm, probe),
                f"ONNX Runtime {weights}": embed_all(peer, probe),
            }
    exact = samples.pop("ONNX Runtime F32")
    cosines = ", ".join(f"{name} {(vectors * exact).sum(1).min():.5f}" for name, vectors in samples.items())
    print(f"\nLeast cosine to ONNX Runtime F32: {cosines}")


if __name__ == "__main__":
    main()
