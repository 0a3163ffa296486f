"""`make bench`. pytest-benchmark drives the rounds, each of which runs every rival; the ratios follow its table."""

from dataclasses import replace

import pytest

from .measure import Race, Setup, record, summary
from .model_cases import model_cases
from .op_cases import op_cases


def pytest_generate_tests(metafunc):
    setup = replace(Setup.usual(), tiny=metafunc.config.getoption("--tiny"))
    cases = [*op_cases(setup), *model_cases(setup)]
    metafunc.parametrize("setup, case", [pytest.param(setup, case, id=case.name) for case in cases])


def test_speed(setup, case, benchmark, request, record_property):
    race = Race(case, setup)
    benchmark.pedantic(race.run_round, rounds=race.rounds)
    result = race.result()
    benchmark.extra_info.update(result)
    record(request.config.getoption("--results"), setup, case.name, result)
    record_property(case.name, summary(result))
