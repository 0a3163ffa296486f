from pathlib import Path

from .machine import RESULTS


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, default=RESULTS, help="the folder for the raw results")
    parser.addoption("--tiny", action="store_true", help="rehearse with small shapes")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("time as a multiple of the first rival's")
    for report in terminalreporter.getreports("passed"):
        for name, line in report.user_properties:
            terminalreporter.line(f"{name}: {line}")
