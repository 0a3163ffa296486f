"""A language model's head and its loss as one op. The model's own forward runs, on logits that are not computed yet."""
