"""The manual's pages, and their parts as a Markdown parser reads them."""

from markdown_it import MarkdownIt

from tests.support.paths import ROOT

README = ROOT / "README.md"
DOCS = ROOT / "docs"
CHANGELOG = DOCS / "changelog.md"
GENERATED = DOCS / "reference" / "cli.md"
PERFORMANCE = DOCS / "internals" / "performance.md"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT))


def tokens(page):
    """Blocks and what is inside them, in order."""
    for block in MarkdownIt().enable("table").parse(page.read_text("utf-8")):
        yield block
        yield from block.children or ()


def fenced(page, language):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info == language]
