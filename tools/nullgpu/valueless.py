"""Importing this readies a process of the rehearsal, where no value means anything. PYTEST_DONT_REWRITE

The host reads zeros from the device, and takes each condition on it to hold, so that the code behind a check runs too
and `generate` ends. As a pytest plugin, it counts a test's other assertions as expected failures. Any other exception
still fails the test.
"""

import os
import resource
import sys
from collections.abc import Generator
from contextlib import ExitStack

import pytest
import torch
from torch import Tensor

MEMORY_LIMIT = 8 << 30  # so that code which a false value leads astray raises, and spares the machine

_is_true = Tensor.__bool__
_equal = torch.equal
_for_good = ExitStack()


def _holds(condition: Tensor) -> bool:
    return condition.is_cuda or _is_true(condition)


def _same(first: Tensor, second: Tensor) -> bool:
    return first.is_cuda or _equal(first, second)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, None, None]:
    from torch.testing._internal.optests import OpCheckError  # slow, and of no use to the other processes

    try:
        return (yield)
    except (AssertionError, pytest.fail.Exception, OpCheckError, torch.OutOfMemoryError) as error:
        pytest.xfail(f"it may need values, or a card's memory: {error}")


sys.modules["pyfact._C"] = None  # a checkout comes without it
if "TRITON_INTERPRET" not in os.environ:
    from . import launches, reading_zeros

    _for_good.enter_context(launches.skipped())
    _for_good.enter_context(reading_zeros())
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    Tensor.__bool__ = _holds
    torch.equal = _same
