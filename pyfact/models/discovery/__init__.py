"""What `apply` finds out by itself about a model that no family describes."""
