from contextlib import closing

import pytest

from underrun.store import Store


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def store(data):
    with closing(Store(data)) as opened:
        yield opened


@pytest.fixture
def reopen(store, data, request):
    def again():
        store.close()
        request.addfinalizer((opened := Store(data)).close)
        return opened

    return again
