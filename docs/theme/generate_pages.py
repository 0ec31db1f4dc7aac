"""MkDocs hooks that generate the home page from the README, and the API pages from the package's exports."""

import inspect
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from stable_baselines3.common.base_class import BaseAlgorithm

import sb3_paper_algos

ROOT = Path(__file__).parents[2]
COMMON_METHODS = ("learn", "get_settings", "save", "load", "save_replay_buffer", "load_replay_buffer")
INTRODUCTIONS = {
    "Algorithms": "Every algorithm also has the [common methods](methods.md) and the rest of SB3's interface.",
    "Methods": "The algorithms share these methods. The last two apply to algorithms with a replay buffer.",
    "Functions": "Import these functions from `sb3_paper_algos`.",
    "Components": "Import these wrappers, callbacks, networks, optimizers and result types from `sb3_paper_algos`.",
    "Errors": "Import these exceptions from `sb3_paper_algos`.",
}


def get_page_title(member: Any) -> str:
    if not inspect.isclass(member):
        return "Functions"
    if issubclass(member, BaseAlgorithm):
        return "Algorithms"
    return "Errors" if issubclass(member, BaseException) else "Components"


def format_directive(member: Any) -> str:
    """Return the mkdocstrings directive that renders the docstring of ``member``."""
    directive = f"::: {member.__module__}.{member.__qualname__}"
    if get_page_title(member) == "Algorithms":
        # The other public methods of an algorithm are hooks for the package's own layers.
        documented_names = re.findall(r"`(\w+)[`(]", (ROOT / "docs" / "api.md").read_text())
        methods = [name for name in vars(member) if name in documented_names]
        directive += f"\n    options: {{members: {methods}}}"
    return directive


def generate_api_pages() -> dict[str, str]:
    """Return the Markdown of each API page, by its path."""
    members_by_title: dict[str, list[Any]] = {title: [] for title in INTRODUCTIONS}
    members_by_title["Methods"] = [getattr(sb3_paper_algos.DQN2015, name) for name in COMMON_METHODS]
    for name in sb3_paper_algos.__all__:
        member = getattr(sb3_paper_algos, name)
        members_by_title[get_page_title(member)].append(member)
    pages = {}
    for title, members in members_by_title.items():
        directives = map(format_directive, members)
        pages[f"api/{title.lower()}.md"] = "\n\n".join([f"# {title}", INTRODUCTIONS[title], *directives])
    return pages


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {"index.md": re.sub(r"\]\(docs/", "](", (ROOT / "README.md").read_text()), **generate_api_pages()}
    for path, content in pages.items():
        files.append(File.generated(config, path, content=content))
    return files


def on_page_content(html: str, **_: Any) -> str:
    """Remove Sphinx roles such as ``:class:``, which Markdown renders as text."""
    return re.sub(r":(?:attr|class|data|exc|func|meth|mod):(?=<code>)", "", html)
