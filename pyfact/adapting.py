"""`apply`: a new adapter."""

import warnings

from .checkpoints.pretrained import join_saves
from .config import Config
from .models import lifecycle
from .models.lifecycle import Model
from .models.methods import method_of, tokens
from .models.methods.scale import with_scale
from .models.state.fingerprint import fingerprint_of
from .models.state.head_search import find_heads
from .models.state.holder import unwrap
from .nn.starts import draw


def apply(model: Model, config: Config) -> Model:
    """Adapts the model in place: freezes the backbone, and leaves the adapter and the task head trainable."""
    method = method_of(config)
    root = unwrap(model)
    found = lifecycle.blocks_to_adapt(root)
    lifecycle.check_unadapted(root, found)
    blocks = lifecycle.blocks_beside_head(found, config)
    heads = find_heads(root, blocks, config.head)
    choice = method.choose(config, blocks)
    config = with_scale(config, blocks)
    fitting = lifecycle.fit(root, blocks, config, choice.placements, tokens.choose(root, config.tokens), heads)
    if choice.left_out:
        warnings.warn(choice.left_out, stacklevel=2)
    draw(fitting.holder, config)
    fitting.start_from_backbone()
    fitting.attach(fingerprint_of(root, found))
    join_saves(root, fitting.holder, blocks)
    return model
