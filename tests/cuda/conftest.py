from tools import nullgpu

# The mock must be loaded before torch, so `test_on_the_mock.py` runs these in processes of their own.
collect_ignore = [] if nullgpu.is_loaded() else ["mocked"]
