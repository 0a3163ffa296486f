"""The tokenizers of text models, and how much those models read."""

from torch import nn
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from ..settings import MAX_TOKENS
from .backbones import quietly

USUAL_MAX_LENGTH = 2048


def load_tokenizer(name: str, **options: object) -> PreTrainedTokenizerBase:
    try:
        with quietly():
            tokenizer = AutoTokenizer.from_pretrained(name, **options)
    except (ValueError, TypeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"{name} has no tokenizer that can be loaded ({cause})") from error
    # Without its files, transformers makes one of the special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise ValueError(f"{name} has no tokenizer; save one beside the model")
    return tokenizer


def context_length(model: PreTrainedModel) -> int:
    """RoBERTa and its kin count their positions from past the padding's."""
    for path, table in model.named_modules():
        if path.endswith("position_embeddings") and isinstance(table, nn.Embedding) and table.padding_idx is not None:
            return table.num_embeddings - table.padding_idx - 1
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or MAX_TOKENS


def max_length_for(model: PreTrainedModel, asked: int | None) -> int:
    limit = context_length(model)
    if asked is not None and asked > limit:
        raise ValueError(f"--max-length is {asked:,}, and {model.name_or_path} reads at most {limit:,} tokens")
    return asked or min(USUAL_MAX_LENGTH, limit)
