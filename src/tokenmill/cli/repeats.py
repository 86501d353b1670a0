"""Warns when an option that takes one value is repeated. It is no error, since scripts rely on the last one winning."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand, TyperOption

from tokenmill.cli import output


class WarnsOfRepeats(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # The parser lists an option once for each time that it occurs, and uses up the list that it is given.
        _values, _rest, given = self.make_parser(ctx).parse_args(args=list(args))
        for option, count in Counter(given).items():
            drops_values = isinstance(option, TyperOption) and not (option.multiple or option.is_flag)
            if count > 1 and drops_values and not ctx.resilient_parsing:
                output.warn(f"{option.opts[0]} was given {count} times, and only its last value counts.")
        return super().parse_args(ctx, args)
