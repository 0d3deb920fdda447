"""The manual's pages, and the fenced blocks in them."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]
FENCED = re.compile(r"^(?:<!-- not run: ([^\n]+) -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)


@dataclass(frozen=True)
class Block:
    page: str
    language: str
    text: str
    not_run: str
    """Why no test can run it, from a `<!-- not run: ... -->` on the line before."""

    @property
    def file(self):
        """The file that its first line names, as `# underrun.yaml` does."""
        named = re.match(r"# (\S+\.(?:yaml|py))\n", self.text)
        return named and named[1]

    @property
    def commands(self):
        """Each shell command, with the output that is shown for it."""
        text = self.text.replace("\\\n", "")
        if self.language == "console":
            return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.M)
        return [(line, "") for line in text.splitlines()] if self.language == "sh" else []


def read(page):
    return (ROOT / page).read_text()


def blocks(*pages):
    return [
        Block(page, language, text, not_run)
        for page in pages or PAGES
        for not_run, language, text in FENCED.findall(read(page))
    ]
