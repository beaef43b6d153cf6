"""Reads the code blocks of a page of the manual.

A block is one of these:
- a file, which has its name as its title, or as a comment on its first line;
- commands, in the language `sh`;
- what those commands print, with the title "It prints". Numbers may differ, and `...` stands for any text;
- an excerpt with another title, such as the log of a real model's run, which a tiny model can't repeat.
"""

import re
from dataclasses import dataclass

_BLOCK_OR_HEADING = re.compile(r'^```(\w*)(?: title="(.*?)")?\n(.*?)^```$|^## ', re.MULTILINE | re.DOTALL)
_FILE_NAME = r"\S+\.\w+"
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")


@dataclass(frozen=True)
class Block:
    language: str
    title: str
    text: str

    @property
    def file(self):
        if re.fullmatch(_FILE_NAME, self.title):
            return self.title
        comment = re.match(rf"# ({_FILE_NAME})\n", self.text)
        return comment[1] if comment else None

    def lines_missing_from(self, printed):
        printed = _NUMBER.sub("0", printed)
        missing = []
        for line in self.text.splitlines():
            parts = _NUMBER.sub("0", line).split("...")
            if not re.search(".*".join(map(re.escape, parts)), printed):
                missing.append(line)
        return missing


def sections(page):
    """Returns the blocks of each section that has any."""
    found = [[]]
    for match in _BLOCK_OR_HEADING.finditer(page.read_text()):
        if match[0] == "## ":
            found.append([])
        else:
            found[-1].append(Block(match[1], match[2] or "", match[3]))
    return [section for section in found if section]


def blocks(page):
    return [block for section in sections(page) for block in section]
