"""Our adapter format, the authors' formats, and PEFT's LoRA folders."""
