import gc
from pathlib import Path

import pytest

from .machine import RESULTS
from .results import RIVALS


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, default=RESULTS, help="the folder for the raw results")
    parser.addoption("--tiny", action="store_true", help="rehearse with small shapes")
    parser.addoption("--rounds", type=int, help="so many rounds of each case")
    names = {"nargs": "+", "choices": list(RIVALS), "metavar": "RIVAL"}
    parser.addoption("--rivals", default=list(RIVALS), help="only these, beside floor and pyfact", **names)
    parser.addoption("--without", default=[], help=f"not these, of {', '.join(RIVALS)}", **names)


def pytest_configure(config):
    if config.getoption("--tiny") and config.getoption("--results") == RESULTS:
        raise pytest.UsageError("--tiny would replace real figures: name another folder with --results")
    if (rounds := config.getoption("--rounds")) is not None and rounds < 1:
        raise pytest.UsageError(f"--rounds must be at least 1; got {rounds}")


def pytest_collection_finish():
    """Else each full collection walks all of torch and transformers, and one may fall into a timed call."""
    gc.collect()
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("time as a multiple of the first rival's")
    for report in terminalreporter.getreports("passed"):
        for name, line in report.user_properties:
            terminalreporter.line(f"{name}: {line}")
