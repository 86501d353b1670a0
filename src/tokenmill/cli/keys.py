"""Defines `tokenmill keys`, which makes the keys of a settings file."""

import json
import secrets
from typing import Annotated

import typer

from tokenmill.cli.output import note
from tokenmill.config.keys import KeySettings, hash_of

keys_app = typer.Typer(no_args_is_help=True, help="Make keys for the settings file.")

_SECRET_PREFIX = "tm-"  # It lets people and secret scanners tell what they have found.


@keys_app.command()
def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Usage and records go by this name.", show_default=False)],
    as_json: Annotated[bool, typer.Option("--json", help="Print the name, secret and sha256 as JSON.")] = False,
) -> None:
    """Print a new secret, and the lines for the settings file that let it in. Nothing is stored."""
    secret = _SECRET_PREFIX + secrets.token_urlsafe(32)
    key = KeySettings(name=name, sha256=hash_of(secret.encode()))
    if as_json:
        print(json.dumps({"name": key.name, "secret": secret, "sha256": key.sha256}))
        return
    note("Give this secret to the key's user. It cannot be shown again.")
    print(secret, end="\n\n")
    note("Add these lines to the settings file, and reload the server.")
    # TOML reads a dot in a bare name as a table within a table, and allows no @ there.
    table = json.dumps(name) if "." in name or "@" in name else name
    print(f'[keys.{table}]\nsha256 = "{key.sha256}"')
