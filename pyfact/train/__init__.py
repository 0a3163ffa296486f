"""Data, the training loop and the tasks behind the commands. These need the `train` extra."""
