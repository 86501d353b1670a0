"""Holds what the user asked of a load test, and checks it before anything is sent."""

import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenmill.errors import SettingsError

MAX_USERS = 100_000
MAX_RATE_PER_S = 100_000
MAX_SPEED = 100_000
MAX_TURNS = 1_000
MAX_IMAGES = 100
MAX_IMAGE_SIDE = 10_000
DEFAULT_IMAGE_SIZE = (1024, 768)
SECONDS_PER_UNIT = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
NUMBER = r"\d+\.?\d*|\.\d+"


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    url: str
    # The caller passes the version in, because importing the package that holds it would lead to the engine.
    tokenmill_version: str = ""
    model: str | None = None
    protocol: str | None = None  # By default it is the one that a batch file was written for, or else chat.
    api_key: str | None = field(default=None, repr=False)
    extra_body: dict[str, Any] = field(default_factory=dict)
    timeout_s: float = 600.0
    users: tuple[int, ...] = ()
    rates: tuple[float, ...] = ()
    speeds: tuple[float, ...] = ()
    arrivals: str = "poisson"
    max_in_flight: int | None = None
    requests: int | None = None
    duration_s: float | None = None
    think_time_s: float = 0.0
    turns: int | None = None
    slo: str | None = None
    max_users: int = 1024
    warm_up: int = 1
    input_tokens: str | None = None
    output_tokens: str = "64"
    prefix_tokens: int = 0
    images: int = 0
    image_size: tuple[int, int] = DEFAULT_IMAGE_SIZE
    prompts: Path | None = None
    prompt_field: str | None = None
    encoding: str | None = None
    trace: Path | None = None
    trace_start_s: float = 0.0
    trace_unit: str | None = None
    trace_block_tokens: int | None = None
    too_long: str | None = None
    seed: int | None = None

    @property
    def replays(self) -> bool:
        """With --users or --rate, a trace gives only its lengths and prefixes, and not its times."""
        return self.trace is not None and not self.users and not self.rates

    def __post_init__(self) -> None:
        faults = (
            (self.users and self.rates, "Give --users or --rate, not both."),
            (self.speeds and not self.replays, "--speed needs --trace, and goes with neither --users nor --rate."),
            (self.trace_start_s and not self.replays, "--trace-start needs --trace, without --users or --rate."),
            (
                not self.trace and (self.trace_unit or self.trace_block_tokens or self.too_long),
                "--trace-unit, --trace-block-tokens and --too-long need --trace.",
            ),
            (
                self.trace and (self.prompts or self.input_tokens or self.prefix_tokens or self.turns),
                "A trace has its own prompts; leave out --prompts, --input-tokens, --prefix-tokens and --turns.",
            ),
            (
                self.images and (self.trace or self.prefix_tokens),
                "--images goes with neither --trace nor --prefix-tokens.",
            ),
            (self.images > MAX_IMAGES, f"--images is at most {MAX_IMAGES}."),
            (self.image_size != DEFAULT_IMAGE_SIZE and not self.images, "--image-size needs --images."),
            (self.turns and self.rates, "--turns is for users, who wait for each answer; it does not go with --rate."),
            ((self.turns or 0) > MAX_TURNS, f"--turns is at most {MAX_TURNS:,}."),
            (
                self.replays and self.think_time_s and not self.turns,
                "--think-time is a user's pause; a trace has its own times.",
            ),
            (self.requests and self.duration_s is not None, "Give --requests or --duration, not both."),
            (self.duration_s == 0, "--duration must be above zero."),
            (self.timeout_s == 0, "--timeout must be above zero."),
            (
                self.rates and self.think_time_s and not self.turns,
                "--think-time is a user's pause; it does not go with --rate.",
            ),
            (self.max_in_flight and not (self.rates or self.replays), "--max-in-flight needs --rate or --trace."),
            (self.prompt_field and not self.prompts, "--prompt-field needs --prompts."),
            (self.encoding and not self.prompts, "--encoding needs --prompts."),
            (self.max_users > MAX_USERS, f"--max-users is at most {MAX_USERS:,}."),
            (
                self.prompts and (self.input_tokens or self.prefix_tokens),
                "--input-tokens and --prefix-tokens shape synthetic prompts; leave them out with --prompts.",
            ),
        )
        if messages := [message for found, message in faults if found]:
            raise SettingsError(" ".join(messages))


def parse_seconds(text: str, flag: str) -> float:
    """Parses a duration such as `90`, `1.5s`, `200ms`, `5m` or `1h`."""
    match = re.fullmatch(rf"\s*({NUMBER})\s*([a-z]*)\s*", text.lower())
    if not match or (match[2] or "s") not in SECONDS_PER_UNIT:
        raise SettingsError(f"{flag} takes a time such as 30, 500ms, 30s or 5m, not {text!r}.")
    return float(match[1]) * SECONDS_PER_UNIT[match[2] or "s"]


def parse_image_size(text: str | None) -> tuple[int, int]:
    if text is None:
        return DEFAULT_IMAGE_SIZE
    match = re.fullmatch(r"\s*(\d{1,9})\s*[x×]\s*(\d{1,9})\s*", text.lower())
    if not match or not all(0 < int(side) <= MAX_IMAGE_SIDE for side in match.groups()):
        raise SettingsError(f"--image-size takes two sides of 1 to {MAX_IMAGE_SIDE:,}, such as 1024x768, not {text!r}.")
    return int(match[1]), int(match[2])


def parse_users(text: str | None) -> tuple[int, ...]:
    numbers = _positive_numbers(text, MAX_USERS)
    if numbers is None or not all(number.is_integer() for number in numbers):
        raise SettingsError(f"--users takes whole numbers from 1 to {MAX_USERS:,}, such as 1,2,4,8, not {text!r}.")
    return tuple(int(number) for number in numbers)


def parse_rates(text: str | None) -> tuple[float, ...]:
    numbers = _positive_numbers(text, MAX_RATE_PER_S)
    if numbers is None:
        raise SettingsError(f"--rate takes numbers above 0 and up to {MAX_RATE_PER_S:,}, such as 0.5,2, not {text!r}.")
    return numbers


def parse_speeds(text: str | None) -> tuple[float, ...]:
    numbers = _positive_numbers(text and re.sub("[x×]", " ", text), MAX_SPEED)
    if numbers is None:
        raise SettingsError(f"--speed takes numbers above 0 and up to {MAX_SPEED:,}, such as 1,2,4, not {text!r}.")
    return numbers


def _positive_numbers(text: str | None, most: int) -> tuple[float, ...] | None:
    """Returns the distinct numbers of a list in rising order, or None if the text is no list of such numbers."""
    if text is None:
        return ()
    try:
        numbers = {float(part) for part in text.replace(",", " ").split()}
    except ValueError:
        return None
    return tuple(sorted(numbers)) if numbers and all(0 < number <= most for number in numbers) else None


def parse_extra_body(text: str | None) -> dict[str, Any]:
    example = """--extra-body takes a JSON object such as '{"temperature": 0}'"""
    try:
        fields = json.loads(text or "{}", parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{example}: {error}.") from None
    if not isinstance(fields, dict):
        raise SettingsError(f"{example}.")
    if fields.get("n") not in (None, 1) or not all(fields.get(name, True) for name in ("stream", "is_streaming_mode")):
        raise SettingsError("--extra-body cannot set `n` or turn streaming off: the figures time one stream each.")
    return fields


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number
