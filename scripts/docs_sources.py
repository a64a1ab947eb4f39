"""An MkDocs hook. It gives a page to each file outside docs/ that the manual links to."""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
LINK = re.compile(r"\]\((\.\./[^)#]+)\)")


def outside(page: Path, link: str) -> Path | None:
    target = (page.parent / link).resolve()
    return None if target.is_relative_to(DOCS) else target.relative_to(ROOT)


def on_files(files, config):
    links = [(page, link) for page in DOCS.rglob("*.md") for link in LINK.findall(page.read_text())]
    for path in {outside(*each) for each in links} - {None}:
        text = f"# {path}\n\n````\n{(ROOT / path).read_text()}````\n"
        files.append(File.generated(config, f"source/{path}.md", content=text))


def on_page_markdown(markdown, page, **others):
    here = DOCS / page.file.src_uri

    def relinked(match: re.Match) -> str:
        path = outside(here, match[1])
        return (
            f"]({os.path.relpath(DOCS / f'source/{path}.md', here.parent)})" if path else match[0]
        )

    return LINK.sub(relinked, markdown)
