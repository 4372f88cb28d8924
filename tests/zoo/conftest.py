import pytest


@pytest.fixture
def widening(request, monkeypatch):
    monkeypatch.setenv("AMP_KIT_WIDEN", request.param)
