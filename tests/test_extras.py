import configparser
import shlex

import pytest

from rota.extras import REQUIREMENTS, missing_extra
from tests.support.launch import ROOT


def declared_extras():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    return {name: text.split() for name, text in setup["options.extras_require"].items() if name != "test"}


def test_the_table_is_that_of_the_package():
    assert declared_extras() == REQUIREMENTS


@pytest.mark.parametrize("extra", REQUIREMENTS)
def test_the_command_installs_the_extras_packages_and_never_asks_an_index_for_rota(extra):
    command = str(missing_extra("This", extra)).partition("with: ")[2]
    words = list(shlex.shlex(command, posix=True, punctuation_chars=True))  # it splits at a > that is not quoted
    assert words == ["pip", "install", *declared_extras()[extra]]
