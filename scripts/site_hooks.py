"""MkDocs hooks that add the pages which are not files in `docs/`.

Those are the documents at the top of the repository, the examples and the API reference. Links in
the Markdown are written to work in the repository, and are redirected here to the site's pages.
"""

import posixpath
import re
from pathlib import Path

import api_reference
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))

# The site's page for each path in the repository that is outside `docs/`.
PAGE_OF = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
    "LICENSE": "licence.md",
    "examples": "examples/index.md",
    **{f"examples/{path.name}": f"examples/{path.stem}.md" for path in EXAMPLES},
}
SOURCE_OF = {page: source for source, page in PAGE_OF.items()}

_RELATIVE_LINK = re.compile(r"(?<=\]\()(?!\w+:)[\w./-]+(?=[#)])")


def on_config(config: MkDocsConfig) -> None:
    """Fills the `API` entry of the navigation with a page for each module."""
    pages = [{title: f"api/{title}.md"} for title in api_reference.titles()]
    for section in config.nav or []:
        for entry in section.get("Reference", []):
            if "API" in entry:
                entry["API"] = pages


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Adds the generated pages."""
    pages = {f"api/{title}.md": text for title, text in api_reference.pages().items()}
    pages |= {page: _markdown(ROOT / source) for source, page in PAGE_OF.items()}
    for page, text in pages.items():
        files.append(File.generated(config, page, content=text))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Redirects the page's links from paths in the repository to pages of the site."""
    here = page.file.src_uri
    folder = posixpath.dirname(SOURCE_OF.get(here, f"docs/{here}"))

    def redirect(link: re.Match[str]) -> str:
        path = posixpath.normpath(posixpath.join(folder, link[0]))
        target = PAGE_OF.get(path, path.removeprefix("docs/"))
        return posixpath.relpath(target, posixpath.dirname(here) or ".")

    return _RELATIVE_LINK.sub(redirect, markdown)


def _markdown(path: Path) -> str:
    if path.is_dir():
        rows = [f"| [{x.name}](examples/{x.name}) | {_summary(x)} |" for x in EXAMPLES]
        return "\n".join(["# Examples", "", "| Program | What it does |", "|---|---|", *rows])
    text = path.read_text("utf-8")
    return f"# {path.name}\n\n````python\n{text}````" if path.suffix == ".py" else text


def _summary(example: Path) -> str:
    return example.read_text("utf-8").partition("\n")[0].strip('"')
