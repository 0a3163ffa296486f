"""Our adapter format, the authors' formats, and LoRA export."""
