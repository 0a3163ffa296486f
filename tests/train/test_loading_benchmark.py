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


def test_the_tables_show_the_figures():
    assert loading.epochs_table({"a": {"cached": 0.049, "uncached": 0.9}}).endswith("| a | 90% | 4.9% |")
    assert loading.sampling_table({"a": {"milliseconds": [1, 2.1], "ratio": 2.1}}).endswith("| 1 ms | 2 ms | 2.10 |")
    assert loading.retrieval_table({"4000": 16 * 10**6}).endswith("| 4,000 | 16 MB | 4.0 kB |")
