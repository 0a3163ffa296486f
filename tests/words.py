"""A tokenizer for the tiny models' 50 ids, whose words are w0 to w45."""

import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers


def tokenizer():
    words = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{index}" for index in range(46))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>")
