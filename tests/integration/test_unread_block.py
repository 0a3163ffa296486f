import pytest

from tests.train.test_distributed import launch


@pytest.mark.slow
def test_a_block_that_nobody_reads_does_not_trip_ddp():
    assert launch("torchrun", "tests.integration.unread_block").count("equal to one process") == 2 * 8
