"""`make bench`. pytest-benchmark drives the rounds, each of which runs every rival; the ratios follow its table."""

from dataclasses import replace

from .gemm_cases import gemm_cases
from .language_cases import language_cases
from .measure import Race, Setup
from .model_cases import model_cases
from .op_cases import op_cases
from .results import record, summary


def pytest_generate_tests(metafunc):
    setup = replace(Setup.usual(), tiny=metafunc.config.getoption("--tiny"))
    cases = [*model_cases(setup), *language_cases(setup), *gemm_cases(setup), *op_cases(setup)]
    metafunc.parametrize("case", cases, ids=[case.name for case in cases])


def test_speed(case, benchmark, request, record_property):
    race = Race(case)
    benchmark.pedantic(race.run_round, rounds=race.rounds)
    result = race.result()
    benchmark.extra_info.update(result)
    record(request.config.getoption("--results"), case.name, result)
    record_property(case.name, summary(result))
