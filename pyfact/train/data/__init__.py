"""Examples, the tables and folders that list them, and their splits."""
