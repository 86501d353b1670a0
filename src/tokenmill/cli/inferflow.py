"""Does the commands' work when they are given one of Inferflow's ini files.

`serve FILE.ini` and `inferflow_service` call `load_service`, and then either `print_check` or, once they serve,
`announce_service`. `generate llm_inference.ini` calls `run_queries`. `perplexity perplexity.ini` loads its own file and
calls `resolve`.
"""

import atexit
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenmill.cli import output, terminal
from tokenmill.cli.options import Flags
from tokenmill.config.inferflow import EngineIni, InferenceIni, load_inference_ini, load_service_ini
from tokenmill.config.inferflow.placement import Placement
from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.errors import InvalidRequestError, SettingsError, TokenmillError
from tokenmill.types.sampling import SamplingParams
from tokenmill.types.timeline import now

if TYPE_CHECKING:
    from tokenmill.llm.request import Request
    from tokenmill.llm.served import ServedModel
    from tokenmill.text import Tokenizer


_EVERY_INTERFACE = "0.0.0.0"


def load_service(
    path: str | Path, flags: Flags, *, environment_path: str | Path | None = None, every_interface: bool = False
) -> EngineIni:
    """Loads a service file, and lays the flags over its settings.

    `inferflow_service` passes `every_interface`, because Inferflow listens on all of them. --host still overrides it.
    """
    ini = load_service_ini(path, environment_path, devices=flags.given.get("devices"))
    settings = ini.settings
    if every_interface:
        settings = replace(settings, server=replace(settings.server, host=_EVERY_INTERFACE))
    return replace(ini, settings=resolve(settings, ini.warnings, flags))


def resolve(settings: Settings, warnings: Iterable[str], flags: Flags) -> Settings:
    """Prints a file's warnings, and gives its settings with the flags on top."""
    output.warn(*warnings)
    return flags.over(replace(settings, models=tuple(map(_with_role_tokens, settings.models))))


def print_check(settings: Settings, placements: Mapping[str, Placement] | None = None) -> None:
    """Prints the settings as JSON for `--check`. Local model files are looked at, but never loaded."""
    document = asdict(settings)
    for part in ("server", "retrieval"):
        secrets = [field.name for field in fields(getattr(settings, part)) if not field.repr]
        document[part] |= {name: "(set)" for name in secrets if document[part][name]}
    for key in document["server"]["keys"]:
        key["sha256"] = "(set)"
    for model, shown in zip(settings.models, document["models"], strict=True):
        output.warn(*_model_problems(model))
        if placements and model.name:
            shown["placement"] = asdict(placements[model.name])
    print(json.dumps(document, indent=2, default=str))


def announce_service(ini: EngineIni, models: Iterable["ServedModel"], url: str) -> None:
    """Prints the service's warnings and writes its status file. Call it once the server is ready."""
    server = ini.settings.server
    for model in models:
        output.warn(*_template_problems(model.settings, model.tokenizer))
    if server.host == _EVERY_INTERFACE:
        who = "clients with the API key" if server.api_key else "anyone who can reach this machine"
        output.note(f"Listening on all interfaces, for {who}. --host 127.0.0.1 keeps it local.")
    if server.log_file:
        output.note(f"Logging to {server.log_file}")
    if ini.status_file:
        names = [model.name for model in ini.settings.models]
        _keep_status_file(ini.status_file, {"pid": os.getpid(), "url": url, "models": names})


def run_queries(path: str | Path, flags: Flags, *, as_json: bool = False) -> None:
    """Answers the file's query list as one batch, and prints the answers in the list's order."""
    ini = load_inference_ini(path, devices=flags.given.get("devices"))
    room_for_all = replace(ini.settings.models[0], max_queue=len(ini.queries))
    with terminal.loaded_model(resolve(replace(ini.settings, models=(room_for_all,)), ini.warnings, flags)) as model:
        output.warn(*_template_problems(model.settings, model.tokenizer))
        if model.info.task == "fill-mask":
            _fill_masks(model, ini, as_json=as_json)
            return
        started = now()
        answers: list[dict[str, Any]] = []
        for query, request in zip(ini.queries, list(_submit(model, ini)), strict=True):
            if not as_json:
                output.note(f"Query {len(answers) + 1}: {query.text}{query.res_prefix}")
            answer = terminal.answer(request, (lambda _: None) if as_json else output.write)
            if not answer.finish_reason:
                raise KeyboardInterrupt
            if not as_json:
                output.write("\n")
            answers.append(terminal.answer_document(request, answer))
        _report(answers, now() - started, as_json=as_json)


def _fill_masks(model: "ServedModel", ini: InferenceIni, *, as_json: bool) -> None:
    from tokenmill.llm import prompts

    answers = []
    for number, query in enumerate(ini.queries, start=1):
        with _naming_query(number):
            (masks,) = model.run(prompts.masks_of_query(model, query))
        answers.append(terminal.masks_document(masks))
        if not as_json:
            output.note(f"Query {number}: {query.text}")
            terminal.write_masks(masks)
    if as_json:
        print(json.dumps({"answers": answers}))


@contextmanager
def _naming_query(number: int) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"query{number}: {error}") from None


def _submit(model: "ServedModel", ini: InferenceIni) -> Iterator["Request"]:
    from tokenmill.llm import prompts
    from tokenmill.llm.request import Request

    params = SamplingParams(
        max_tokens=ini.max_tokens, temperature=ini.temperature, seed=ini.seed, strategy=model.settings.strategy
    )
    for number, query in enumerate(ini.queries, start=1):
        with _naming_query(number):
            request = Request(model, [prompts.from_query(model, query)], params)
            request.submit()
        yield request


def _report(answers: list[dict[str, Any]], seconds: float, *, as_json: bool) -> None:
    tokens = sum(len(answer["token_ids"]) for answer in answers)
    if as_json:
        print(json.dumps({"answers": answers, "seconds": seconds, "tokens_per_s": tokens / seconds}))
    elif tokens:
        speed = f"{1000 * seconds / tokens:.2f} ms per token, {tokens / seconds:.1f} tokens/s"
        output.note(f"{tokens} tokens in {seconds:.2f} s: {speed}")


def _with_role_tokens(model: ModelSettings) -> ModelSettings:
    if not model.decoder_template or "_token}" not in model.decoder_template:
        return model
    from tokenmill.checkpoint import open_checkpoint
    from tokenmill.text.inferflow_template import with_role_tokens

    try:
        checkpoint = open_checkpoint(model.source, weights=False, model_dir=model.model_dir)
    except TokenmillError:
        return model  # Loading or checking the model will report the error.
    return replace(model, decoder_template=with_role_tokens(model.decoder_template, checkpoint.generation_config))


def _model_problems(model: ModelSettings) -> list[str]:
    if not os.path.exists(model.source):  # noqa: PTH110 - Path.exists raises for overlong and unreadable names
        return []  # This is a name on the hub, or a folder that the ini's reader has already reported as missing.
    from tokenmill.runner.blueprint import make_blueprint
    from tokenmill.text import load_tokenizer

    try:
        blueprint = make_blueprint(replace(model, devices=None))
        tokenizer = load_tokenizer(blueprint.checkpoint)
    except TokenmillError as error:
        return [f"{model.name or model.source} cannot be loaded yet: {error}"]
    return [*filter(None, [blueprint.threshold_warning]), *_template_problems(model, tokenizer)]


def _template_problems(model: ModelSettings, tokenizer: "Tokenizer") -> list[str]:
    from tokenmill.text.inferflow_template import unknown_tokens

    try:
        templates = filter(None, (model.encoder_template, model.decoder_template))
        unknown = [token for template in templates for token in unknown_tokens(tokenizer, template)]
    except InvalidRequestError as error:
        raise SettingsError(f"[model.{model.name}]: {error}") from None
    return [f"[model.{model.name}]: the vocabulary lacks {token!r}, so the template drops it." for token in unknown]


def _keep_status_file(path: Path, status: dict[str, Any]) -> None:
    """Writes the status file and removes it at exit, so that it exists for as long as the server runs."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"version": 1, **status}))
    except OSError as error:
        output.warn(f"Cannot write the status file {path}: {error.strerror}.")
    else:
        atexit.register(path.unlink, missing_ok=True)
