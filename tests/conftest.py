import pytest
from harness import Daemon


@pytest.fixture
def daemon():
    """A daemon of the test's own, with its triggers off."""
    with Daemon() as running:
        yield running
    assert "Traceback" not in running.log, running.log
