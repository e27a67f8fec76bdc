import pytest

from pvminer_fast.annotations.formats.rows import warn_once


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    warn_once.cache_clear()
