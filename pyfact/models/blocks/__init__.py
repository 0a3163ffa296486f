"""Block fusion: how a block is described, how the description is checked, and how it runs on the executor."""
