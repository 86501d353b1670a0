"""Checks that a library still uses the internals that we override, replace or set.

Python lets a subclass override a method that nobody calls any more, and lets anyone set an attribute that nobody reads.
After a change in the library, such a patch would do nothing and say nothing.
"""

import inspect
import pkgutil
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from types import CodeType

from tokenmill.errors import SettingsError

# This maps a function of the library, written as "module:Class.method", to the names that its code must use.
Uses = Mapping[str, Sequence[str]]


def require_uses(package: str, uses: Uses, install_target: str) -> None:
    """Raises SettingsError with all that has changed. `install_target` is what pip gets, to put it right."""
    if changes := [change for function, names in uses.items() if (change := _change(function, names))]:
        raise unsupported(package, "; ".join(changes), install_target)


def unsupported(package: str, change: str, install_target: str) -> SettingsError:
    return SettingsError(
        f"{package} {version(package)} is not supported, because internals that Tokenmill relies on have changed: "
        f'{change}. To get a version that works, run in the source folder: pip install "{install_target}"'
    )


def _change(function: str, names: Sequence[str]) -> str | None:
    try:
        used = _names_in(inspect.unwrap(pkgutil.resolve_name(function)).__code__)
    except (ImportError, AttributeError):
        return f"{function} is gone"
    missing = [name for name in names if name not in used]
    return f"{function} no longer uses {', '.join(missing)}" if missing else None


def _names_in(code: CodeType) -> set[str]:
    """Lists the globals and attributes that the code uses, in its inner functions and comprehensions too."""
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)
