import pytest

from tools.nullgpu import launches


@pytest.fixture
def launched():
    """Triton's launches, none of which is compiled."""
    with launches.skipped() as noted:
        yield noted
