"""A pytest plugin for `make gpu`, which installs nothing: a test whose package is missing is skipped, by that name."""

import importlib.util
from collections.abc import Generator

import pytest

Report = pytest.TestReport | pytest.CollectReport


def _missing_package(error: BaseException | None) -> str | None:
    if error is None:
        return None
    if not isinstance(error, ModuleNotFoundError) or error.name is None:
        return _missing_package(error.__cause__)
    package = error.name.partition(".")[0]
    return package if importlib.util.find_spec(package) is None else None


def _skipped_if_missing(report: Report, call: pytest.CallInfo | None) -> Report:
    if report.failed and call and call.excinfo and (package := _missing_package(call.excinfo.value)):
        report.outcome = "skipped"
        report.longrepr = report.fspath, 1, f"{package} is not installed"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, Report, Report]:
    report = yield
    return _skipped_if_missing(report, getattr(report, "call", None))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call: pytest.CallInfo) -> Generator[None, Report, Report]:
    return _skipped_if_missing((yield), call)
