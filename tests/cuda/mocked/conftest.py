import pytest
import torch

from tools.nullgpu import launches


@pytest.fixture
def launched():
    """Triton's launches, none of which is compiled."""
    with launches.skipped() as noted:
        yield noted


@pytest.fixture(autouse=True)
def hub_layers(monkeypatch):
    """Each kernel that transformers would download is a local layer instead. This lists those that were loaded."""
    loaded = []
    try:
        from kernels import LayerRepository
    except ImportError:  # older versions of transformers do without the package
        return loaded

    def load(repository):
        def forward(self, *args, **kwargs):
            if "rotary" in repository.layer_name:
                return args[:2]  # it stands for a function, which has no class to fall back on
            return type(self).forward(self, *args, **kwargs)

        loaded.append(repository.layer_name)
        return type(repository.layer_name, (torch.nn.Module,), {"forward": forward, "can_torch_compile": True})

    library = LayerRepository.__module__
    monkeypatch.setattr(LayerRepository, "load", load)
    monkeypatch.setattr(f"{library}._validate_layer", lambda **_: None)
    monkeypatch.setattr(f"{library}._CACHED_LAYER", {})
    return loaded
