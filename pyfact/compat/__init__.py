"""Every private name of another library that pyfact relies on. `tests/test_compat.py` pins each."""
