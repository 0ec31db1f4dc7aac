"""Programs and commands written against the released documentation must keep working."""

import inspect
import re
from operator import attrgetter
from pathlib import Path

import pytest
import yaml

import sb3_paper_algos
from sb3_paper_algos.cli.arguments import build_parser

RELEASED_API = yaml.safe_load(Path(__file__).with_name("released_api.yml").read_text())


@pytest.mark.parametrize("name", RELEASED_API["parameters"])
def test_callable_accepts_released_arguments(name):
    member = attrgetter(name)(sb3_paper_algos)
    positional_names, _, keyword_names = (part.split() for part in RELEASED_API["parameters"][name].partition("*"))
    assert callable(member)
    if positional_names or keyword_names:  # built-in exception types have no signature
        parameters = inspect.signature(member).parameters
        assert list(parameters)[: len(positional_names)] == positional_names
        assert set(keyword_names) <= parameters.keys()


@pytest.mark.parametrize("command", RELEASED_API["flags"])
def test_command_accepts_released_flags(command):
    (subparsers,) = (action.choices for action in build_parser()._actions if action.choices)
    flags = re.findall(r"(?<![\w-])--?[a-z][\w-]*", subparsers[command].format_help())
    assert set(RELEASED_API["flags"][command].split()) <= set(flags)
