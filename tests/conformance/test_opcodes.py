import pytest

from relay_sparse.frontends import OperatorConverter, describe
from tests.conformance import opcode_page
from tests.conformance.scenarios import SCENARIOS, make


@pytest.mark.parametrize("name", SCENARIOS)
def test_matches_litert(name):
    make(name).assert_matches(runs=3)


def test_every_accepted_opcode_is_run_against_litert():
    tested = {opcode for name in SCENARIOS for opcode in describe(make(name).build()).opcodes}
    untested = set(OperatorConverter.converters) - tested
    assert {opcode for opcode in untested if not opcode.startswith("Flex")} == set()  # test_flex.py


def test_the_page_of_opcodes_is_current():
    assert opcode_page.PAGE.read_text() == opcode_page.text(), opcode_page.__doc__
