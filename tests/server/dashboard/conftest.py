import pytest

from support.browser import chromium
from support.programs import require


@pytest.fixture(scope="module")
def browser():
    with chromium(require("chromium")) as browser:
        yield browser
