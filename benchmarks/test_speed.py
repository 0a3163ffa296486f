"""`make bench`. pytest-benchmark drives the rounds, each of which runs every rival; the ratios follow its table."""

from dataclasses import replace

from .gemm_cases import gemm_cases
from .language_cases import language_cases
from .measure import Race, Setup
from .model_cases import model_cases
from .op_cases import op_cases
from .results import record, summary


def all_cases(config):
    rivals = set(config.getoption("--rivals")) - set(config.getoption("--without"))
    setup = replace(Setup.usual(), tiny=config.getoption("--tiny")).with_only(*rivals)
    return {case.name: case for cases in (model_cases, language_cases, gemm_cases, op_cases) for case in cases(setup)}


def pytest_generate_tests(metafunc):
    cases = all_cases(metafunc.config)
    metafunc.parametrize("case", cases.values(), ids=cases)


def test_speed(case, benchmark, pytestconfig, record_property):
    race = Race(case)
    benchmark.pedantic(race.run_round, rounds=pytestconfig.getoption("--rounds") or race.rounds)
    result = race.result()
    benchmark.extra_info.update(result)
    record(pytestconfig.getoption("--results"), case.name, result, existing=all_cases(pytestconfig))
    record_property(case.name, summary(result))
