import logging

import pytest


@pytest.fixture
def notices(caplog, monkeypatch):
    """Our log, which the command line keeps from the root logger."""
    monkeypatch.setattr(logging.getLogger("pvminer_fast"), "propagate", True)
    return caplog
