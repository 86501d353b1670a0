"""Retakes the pictures in docs/images, from real traffic on a real model. Needs `chromium` on PATH.

python benchmarks/dashboard_screenshot.py
"""

import argparse
import random
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support.browser import LAPTOP, chromium  # noqa: E402
from support.models import SMOL  # noqa: E402
from support.server import PATIENCE_S, running_server  # noqa: E402

# Tight on purpose, so that the rush gives the diagnosis something to say.
SERVER_FLAGS = ("--max-concurrent", 6, "--kv-cache-tokens", 896, "--swap-tokens", 2048)
PHASES = [(14, 2), (14, 9), (14, 1), (18, 5)]  # seconds, and users who keep asking

INSTRUCTIONS = "You are the help desk of a flour mill. Answer politely and in plain words, and give an example."
QUESTIONS = [
    "How does a water wheel turn a millstone?",
    "Write a short story about a miller and a very patient cat.",
    "Which flour is best for bread, and why?",
    "Explain how to keep a sourdough starter alive during a long holiday.",
]


def chat_request(chance, model_name):
    question = f"Order {chance.randrange(10**4)}. " + " ".join(chance.choices(QUESTIONS, k=chance.randint(1, 8)))
    return {
        "model": model_name,
        "messages": [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": question}],
        "max_tokens": 0 if chance.random() < 0.04 else chance.randint(40, 180),  # a few clients get it wrong
        "temperature": 0.7,
        "stream": True,
    }


def send_traffic(client, model_name, pool):
    """Returns when the last phase ends, while its answers are still being written."""
    chance, asking = random.Random(2), set()
    for seconds, users in PHASES:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            asking = {future for future in asking if not future.done()}
            if len(asking) < users:
                asking.add(pool.submit(client.post, "/v1/chat/completions", json=chat_request(chance, model_name)))
            time.sleep(0.15)


def photograph(page, folder):
    page.screenshot(path=folder / "dashboard.png", full_page=True, clip=LAPTOP | {"x": 0, "y": 0, "height": 1900})
    with page.expect_response("**/stats/requests?*"):  # the charts take their colours from the next answer
        page.click("#theme")
    page.wait_for_timeout(1000)
    page.screenshot(path=folder / "dashboard-dark.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--folder", type=Path, default=ROOT / "docs" / "images")
    arguments = parser.parse_args()
    path = shutil.which("chromium") or sys.exit("chromium is not on PATH.")
    name = Path(arguments.model).name
    with (
        running_server(f"{name}={arguments.model}", *SERVER_FLAGS) as server,
        chromium(path) as browser,
        httpx.Client(base_url=server.url, timeout=None) as client,
        ThreadPoolExecutor(max(users for _, users in PHASES)) as pool,
    ):
        page = browser.new_page(viewport=LAPTOP, color_scheme="light")
        page.set_default_timeout(PATIENCE_S * 1000)
        page.goto(f"{server.url}/dashboard#window=60")
        send_traffic(client, name, pool)
        photograph(page, arguments.folder)


if __name__ == "__main__":
    main()
