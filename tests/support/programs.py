"""Outside programs that some tests drive."""

import os
import shutil

import pytest


def require(name):
    """The program's path. Without it the test is skipped, except in CI, which must run everything."""
    if path := shutil.which(name):
        return path
    if os.environ.get("CI") == "true":
        pytest.fail(f"{name} is not on PATH; .ci/run should have installed it")
    pytest.skip(f"{name} is not on PATH")
