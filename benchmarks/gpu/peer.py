"""What the engine is compared with: the card's own limits, and transformers."""

import time

import torch


def seconds_of(work, device):
    """The best of three, after one to warm up."""
    laps = []
    for _ in range(4):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        laps.append(time.perf_counter() - start)
    return min(laps[1:])


def measure_limits(device, size):
    """Bytes read per second, and BF16 operations per second, on matrices of size²."""
    left, right = torch.randn((2, size, size), device=device, dtype=torch.bfloat16)
    memory = torch.randn((16, size, size), device=device)
    reading = seconds_of(lambda: [memory.sum() for _ in range(10)], device)
    multiplying = seconds_of(lambda: [left @ right for _ in range(10)], device)
    return 10 * memory.nbytes / reading, 10 * 2 * size**3 / multiplying


class Transformers:
    def __init__(self, folder, device):
        from transformers import AutoModelForCausalLM

        self._model, self._device = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16), device
        self._model.to(device)

    def rate(self, case, compiled=False):
        """As `run.py` counts it. With a static cache, transformers compiles its decoding step."""
        prompts = torch.randint(1, self._model.config.vocab_size, (case.users, case.prompt), device=self._device)
        options = {"attention_mask": torch.ones_like(prompts), "do_sample": False, "pad_token_id": 0}
        options |= {"cache_implementation": "static"} if compiled else {}

        def seconds(count):
            lengths = {"max_new_tokens": count, "min_new_tokens": count}
            return seconds_of(lambda: self._model.generate(prompts, **lengths, **options), self._device)

        if case.counts == "prefill":
            return case.prompt / seconds(1)
        return case.users * (case.output - 1) / (seconds(case.output) - seconds(1))
