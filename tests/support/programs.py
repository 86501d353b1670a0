"""Outside programs that some tests drive."""

import os
import shutil

import pytest


def require(name):
    """Returns the program's path."""
    path = shutil.which(name)
    if not path:
        skip_or_fail(f"{name} is not on PATH; .ci/install-programs installs it")
    return path


def skip_or_fail(reason):
    """Skips a test that lacks something from outside. In CI it fails instead, since CI must run everything."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)
