import ast
import inspect
import re
import shlex
from pathlib import Path

import pytest

import sb3_paper_algos
from sb3_paper_algos.cli.arguments import build_parser
from sb3_paper_algos.presets import provenance, registry
from sb3_paper_algos.presets.paper_block import SOURCE_LABELS
from sb3_paper_algos.presets.run_config import load_run_config
from sb3_paper_algos.settings import get_init_parameters

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "sb3_paper_algos"
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
# The presets that a table describes, by its page and the header of its second column.
SETTINGS_TABLES = {
    ("dqn2013.md", "Default"): [("dqn2013", "ALE/Pong-v5")],
    ("dqn2015.md", "Default"): [("dqn2015", "ALE/Pong-v5")],
    ("double_dqn.md", "Value"): [("double_dqn", "ALE/Pong-v5", "tuned")],
    ("mfec.md", "Default"): [("mfec", "ALE/Pong-v5")],
    ("ddpg2016.md", "Default"): [("ddpg2016", "Hopper-v5")],
    ("ddpg2016.md", "Value"): [("ddpg2016", "Hopper-v5", "pixels")],
    ("async.md", "Default"): [(algo, "ALE/Pong-v5") for algo in ("async_q", "async_sarsa", "async_nstep_q", "a3c")],
    ("gorila.md", "Default"): [("gorila", "ALE/Pong-v5")],
    ("dsr.md", "Default"): [("dsr", "PaperMaze-Small-v0", "paper")],
}


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def read_table(page_name, column):
    """Return the rows of the settings table that has the header ``column``, each as a mapping from header to cell."""
    for table in re.findall(r"(?:^\|.*\n)+", (ROOT / "docs" / page_name).read_text(), re.MULTILINE):
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        if header[0] == "Keyword" and column in header:
            return [dict(zip(header, row, strict=True)) for row in rows]
    pytest.fail(f"{page_name} has no table with the column {column}")


def parse_value(cell):
    """Parse the Python literal in ``cell``, ignoring backticks and thousands separators."""
    return ast.literal_eval(re.sub(r"`|(?<=\d),(?=\d{3})", "", cell))


def get_defaults(cls, prefix=""):
    return provenance.flatten_settings(
        {name: parameter.default for name, parameter in get_init_parameters(cls).items()}, prefix
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_examples_run_without_epsilon_warning(page, tmp_path, monkeypatch, recwarn, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_registered", {})
    examples = read_code_blocks(page, "python")
    for example in examples[1:] if page == README else examples:  # the README's first example has its own test
        exec(example, {})
    messages = [*(str(warning.message) for warning in recwarn), *caplog.messages]
    assert [message for message in messages if "epsilon" in message] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_command_examples_parse(page):
    for command in re.findall(r"sb3-paper (.*)", "".join(read_code_blocks(page, "bash"))):
        assert build_parser().parse_args(shlex.split(command, comments=True)).command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_exist(page):
    paths = re.findall(r"`(\w+/[\w/]+\.py)\b", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists() and not (PACKAGE / path).exists()] == []


def test_first_readme_example_learns(capsys):
    namespace = {}
    exec(read_code_blocks(README, "python")[0], namespace)
    printed_score = float(capsys.readouterr().out.split()[0])
    assert printed_score > 100  # random play scores about 22
    assert namespace["model"].exploration_rate < 0.5


@pytest.mark.parametrize(("page_name", "column"), SETTINGS_TABLES)
def test_settings_table_matches_presets(page_name, column):
    documented = {
        row["Keyword"].strip("`"): (parse_value(row[column]), row["Source"]) for row in read_table(page_name, column)
    }
    checked_keywords = set()
    for arguments in SETTINGS_TABLES[page_name, column]:
        run_config = load_run_config(*arguments)
        cls, sources = registry.get_algorithm_class(run_config.algo), provenance.find_reference(run_config).sources
        values = get_defaults(cls.policy_aliases[run_config.config["policy"]], "policy_kwargs.") | get_defaults(cls)
        values |= provenance.get_audited_values(run_config)
        for keyword in documented.keys() & values.keys():
            value, label = documented[keyword]
            assert value == values[keyword], keyword
            assert label == SOURCE_LABELS[sources[keyword].kind] if keyword in sources else label != "paper", keyword
            checked_keywords.add(keyword)
    assert checked_keywords == documented.keys()


@pytest.mark.parametrize("wrapper_name", ["NatureAtari", "Atari2013", "EpisodicControlAtari"])
def test_atari_table_matches_wrapper_defaults(wrapper_name):
    column = f"`{wrapper_name}`"
    documented = {row["Keyword"].strip("`"): parse_value(row[column]) for row in read_table("atari.md", column)}
    defaults = get_defaults(getattr(sb3_paper_algos, wrapper_name))
    assert documented == {name: value for name, value in defaults.items() if name not in ("env", "training")}


@pytest.mark.parametrize("name", sb3_paper_algos.__all__)
def test_api_page_lists_export(name):
    assert re.search(rf"`{name}[`(]", (ROOT / "docs" / "api.md").read_text())


@pytest.mark.parametrize("name", [name for name in sb3_paper_algos.__all__ if name.islower()])
def test_api_page_matches_function_signature(name):
    signature = re.search(rf"`{name}\((.*?)\)`", (ROOT / "docs" / "api.md").read_text(), re.DOTALL)[1]
    expected_parameters = list(inspect.signature(getattr(sb3_paper_algos, name)).parameters)
    assert re.findall(r"(\w+)(?:=[^,]+)?(?:,|$)", signature) == expected_parameters


def test_equations_page_names_existing_definitions():
    locations = re.findall(r"`(\S+\.py)` \| `(\w+)`", (ROOT / "docs" / "equations.md").read_text())
    assert len(locations) > 20
    for path, name in locations:
        assert re.search(rf"(def|class) {name}\b", (PACKAGE / path).read_text())
