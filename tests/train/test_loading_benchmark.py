"""The benchmark behind docs/data.md."""

import pytest

from benchmarks.loading import epochs, sampling
from benchmarks.loading.media import write_video
from benchmarks.report import loading
from pyfact.train.settings import Settings


def test_the_share_of_loading_is_a_share(vit, colours, tmp_path):
    shares = epochs.shares(Settings(str(vit), str(colours), epochs=2), tmp_path)
    assert shares.keys() == {"cached", "uncached"} and all(0 < share < 1 for share in shares.values())


def test_wrong_frames_are_not_timed(tmp_path):
    file = write_video(tmp_path / "a.mp4", range(40), (64, 32), "libx264", 12)
    sampling.check(file, 40)
    with pytest.raises(AssertionError, match="does not give the frames"):
        sampling.check(file, 30)


def test_a_missed_target_is_marked():
    shares = {name: {"cached": share, "uncached": 0.9} for name, share in (("a", 0.049), ("b", 0.05))}
    times = {name: {"milliseconds": [1, ratio], "ratio": ratio} for name, ratio in (("a", 2), ("b", 2.1))}
    memory = {"1000": 10**6, "4000": 16 * 10**6}
    for text in (loading.epochs_table(shares), loading.sampling_table(times), loading.retrieval_table(memory)):
        assert ["missed" in line for line in text.splitlines()[2:]] == [False, True]
