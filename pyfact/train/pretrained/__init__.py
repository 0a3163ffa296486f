"""Models of transformers and timm, as the tasks need them."""
