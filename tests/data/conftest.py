import pytest

from reflectune.data import read, records, tables, text


@pytest.fixture
def lower_limit(monkeypatch):
    """Set a limit in each module that knows it."""

    def lower(name, value):
        for module in read, records, tables, text:
            monkeypatch.setattr(module, name, value, raising=False)

    return lower
