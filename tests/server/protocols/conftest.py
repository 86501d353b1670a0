import pytest

from support.steered import steered_server


@pytest.fixture(scope="module")
def steered(tmp_path_factory):
    with steered_server(tmp_path_factory.mktemp("steered")) as server:
        yield server
