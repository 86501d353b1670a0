"""Do `tokenmill bench` and guidellm report the same figures for one llama.cpp server?

    python benchmarks/load_tester_agreement.py --llama-server PATH --guidellm PATH --gguf FILE --tokenizer NAME

The two take turns, so that a drift of the machine falls on both. Each makes its own prompts and computes its own
figures. A shared machine's speed moves by more than 5% from one run to the next, so each run is also scaled by what the
server itself says that a token cost it meanwhile. The exit status is non-zero if the scaled medians differ by over 5%.
"""

import argparse
import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np

TOLERANCE = 0.05
FIGURES = ("mean TTFT (ms)", "mean gap (ms)", "mean total (ms)", "output tokens/s", "input tokens", "output tokens")


@contextlib.contextmanager
def llama_server(arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    context = arguments.users * (arguments.input_tokens + arguments.output_tokens + 64)
    command = [arguments.llama_server, "-m", arguments.gguf, "--host", "127.0.0.1", "--port", port, "--cache-ram", 0]
    command += ["--threads", arguments.threads, "--parallel", arguments.users, "--ctx-size", context, "--metrics"]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(map(str, command), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not is_ready(url):
                if process.poll() is not None:
                    sys.exit(f"llama-server exited with status {process.returncode}")
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()


def is_ready(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
        return True
    return False


def server_counters(url):
    """Seconds and tokens of prefill, then of decode."""
    with urllib.request.urlopen(f"{url}/metrics") as reply:
        values = dict(line.split()[:2] for line in reply.read().decode().splitlines() if line.startswith("llamacpp:"))
    names = ("prompt_seconds", "prompt_tokens", "tokens_predicted_seconds", "tokens_predicted")
    return np.array([float(values[f"llamacpp:{name}_total"]) for name in names])


def slowness(spent, overall, arguments):
    """For each figure, the factor by which the server's own speed in one run moved it."""
    costs, usual = spent[::2] / spent[1::2], overall[::2] / overall[1::2]
    lengths = (arguments.input_tokens, arguments.output_tokens)
    whole = (costs @ lengths) / (usual @ lengths)
    return np.array([*(costs / usual), whole, 1 / whole, 1, 1])


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def with_tokenmill(url, arguments, folder, seed):
    output = run(
        *(sys.executable, "-m", "tokenmill", "bench", url, "--json", "--protocol", "completions", "--seed", seed),
        *("--users", arguments.users, "--requests", arguments.requests, "--out", folder),
        *("--input-tokens", arguments.input_tokens, "--output-tokens", arguments.output_tokens),
    )
    level = json.loads(output)["levels"][0]
    assert not any(level["errors"].values()), level["warnings"]
    times = [1000 * level[key]["mean"] for key in ("ttft_s", "itl_s", "total_s")]
    return [*times, level["output_tokens_per_s"], level["input_tokens"]["mean"], level["output_tokens"]["mean"]]


def with_guidellm(url, arguments, folder, seed):
    report = Path(folder) / "guidellm.json"
    run(
        *(arguments.guidellm, "run", "--disable-console-interactive", "--output", f"kind=json,path={report}"),
        *("--backend", f"kind=openai_http,target={url},request_format=/v1/completions"),
        *("--profile", f"kind=concurrent,streams={arguments.users}", "--seed", f"kind=static,value={seed}"),
        *("--constraint", f"kind=max_requests,count={arguments.requests}"),
        *("--tokenizer", f"kind=huggingface_auto,model={arguments.tokenizer}"),
        "--data",
        f"kind=synthetic_text,prompt_tokens={arguments.input_tokens},output_tokens={arguments.output_tokens}",
    )
    metrics = json.loads(report.read_text())["benchmarks"][0]["metrics"]
    assert not metrics["request_totals"]["errored"], metrics["request_totals"]
    keys = ("time_to_first_token_ms", "inter_token_latency_ms", "request_latency", "output_tokens_per_second")
    ttft, gap, total_s, *rest = (
        metrics[key]["successful"]["mean"] for key in (*keys, "prompt_token_count", "output_token_count")
    )
    return [ttft, gap, 1000 * total_s, *rest]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("--llama-server", "--guidellm", "--gguf"):
        parser.add_argument(name, required=True, type=Path)
    parser.add_argument("--tokenizer", required=True, help="the model's Hugging Face name, which guidellm needs")
    defaults = {"users": 1, "requests": 8, "input-tokens": 128, "output-tokens": 32, "threads": 1, "rounds": 3}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()

    rounds = {with_tokenmill: [], with_guidellm: []}
    with llama_server(arguments) as url:
        for number in range(arguments.rounds):
            for tool in list(rounds)[:: -1 if number % 2 else 1]:
                before = server_counters(url)
                with tempfile.TemporaryDirectory() as folder:
                    figures = np.array(tool(url, arguments, folder, seed=number + 1))
                rounds[tool].append((figures, server_counters(url) - before))
                print(f"{tool.__name__:15}", *(f"{value:9.2f}" for value in figures), flush=True)
        overall = server_counters(url)

    ours, theirs = (np.median([figures for figures, _ in runs], axis=0) for runs in rounds.values())
    scaled = [
        np.median([figures / slowness(spent, overall, arguments) for figures, spent in runs], axis=0)
        for runs in rounds.values()
    ]
    apart = scaled[0] / scaled[1] - 1
    print(f"\n{'Figure':18}{'tokenmill':>11}{'guidellm':>11}{'apart':>9}{'scaled':>9}")
    for name, one, other, left in zip(FIGURES, ours, theirs, apart, strict=True):
        print(f"{name:18}{one:11.2f}{other:11.2f}{one / other - 1:+9.1%}{left:+9.1%}")
    agree = np.abs(apart).max() <= TOLERANCE
    print(f"{'PASS' if agree else 'FAIL'}: every figure within {TOLERANCE:.0%}")
    sys.exit(0 if agree else 1)


if __name__ == "__main__":
    main()
