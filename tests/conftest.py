import pytest
from harness import Daemon


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the golden files")


@pytest.fixture
def daemon():
    """A daemon of the test's own, with its triggers off."""
    with Daemon() as running:
        yield running
    assert "Traceback" not in running.log, running.log
