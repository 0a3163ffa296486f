import itertools

import pytest
import torch
import transformers as hf
from torch.profiler import profile

import pyfact
from pyfact import FacTConfig
from pyfact.nn.binding import Binding
from tests import zoo
from tests.oracle import assert_near


def test_it_holds_one_layer_at_a_time():
    model = hf.ViTModel(hf.ViTConfig(**zoo.SIZE | {"hidden_size": 256, "num_hidden_layers": 8}, **zoo.IMAGE))
    zoo.randomize(pyfact.apply(model, FacTConfig()))
    with profile(profile_memory=True) as profiler:
        pyfact.merge(model)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    assert peak <= 4 * max(parameter.nbytes for parameter in model.parameters())


def test_an_overflow_in_the_last_layer_changes_no_weight():
    model = zoo.adapted("vit", FacTConfig()).half()
    model.pyfact.float().vision.layer1.down.core.data.fill_(1e8)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(ValueError, match="would overflow torch.float16"):
        pyfact.merge(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("interrupted_call, is_merged", [(7, False), (12 + 7, True)])
def test_an_interrupted_merge_is_whole_or_absent(interrupted_call, is_merged, monkeypatch):
    """The first twelve calls rehearse, and the next twelve write."""
    model, merged, calls = zoo.adapted("vit", FacTConfig()), Binding.merged, itertools.count(1)
    expected = zoo.run(model)

    def interrupted(*args):
        if next(calls) == interrupted_call:
            raise KeyboardInterrupt
        return merged(*args)

    monkeypatch.setattr(Binding, "merged", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pyfact.merge(model)
    assert hasattr(model, "pyfact") != is_merged
    assert_near(zoo.run(model), expected, 2e-5)
