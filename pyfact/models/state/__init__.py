"""What an adapted model carries beside its factors."""
