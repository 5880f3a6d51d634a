"""Gives the site the pages that lie outside docs/: the README, and linked source files."""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parent.parent
FROM_ROOT = {
    "index.md": "README.md",
    "changelog.md": "CHANGELOG.md",
    "contributing.md": "CONTRIBUTING.md",
}
LINK = re.compile(r"(?<=\]\()(?!\w+:|#)[^)#\s]+")
LANGUAGES = {".py": "python", ".gin": "python", ".yaml": "yaml", ".sh": "sh", ".sbatch": "sh"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {name: (ROOT / path).read_text() for name, path in FROM_ROOT.items()}
    written = pages | {x.src_uri: x.content_string for x in files.documentation_pages()}
    for name, text in written.items():
        for path in (_in_repository(name, link) for link in LINK.findall(text)):
            # A link to nothing gets no page, which the strict build then reports.
            if _page_of(path).startswith("source/") and (ROOT / path).exists():
                pages[_page_of(path)] = _listing(path)
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    name = page.file.src_uri
    if "/" in name:
        return markdown
    return LINK.sub(lambda link: _page_of(_in_repository(name, link[0])), markdown)


def _in_repository(page: str, link: str) -> str:
    return posixpath.normpath(link if page in FROM_ROOT else f"docs/{link}")


def _page_of(path: str) -> str:
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return next((name for name, x in FROM_ROOT.items() if x == path), f"source/{path}.md")


def _listing(path: str) -> str:
    source = ROOT / path
    parts = [f"# {path}"]
    for file in sorted(source.glob("*.*")) if source.is_dir() else [source]:
        parts += [f"## {file.name}"] * source.is_dir()
        parts.append(f"````{LANGUAGES.get(file.suffix, 'text')}\n{file.read_text()}````")
    return "\n\n".join(parts)
