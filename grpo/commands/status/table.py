"""Lays out a table as plain text that fits the terminal. A table that is too wide is continued below, never cut."""

import shutil

from rich.cells import cell_len

from grpo.monitor.console import printable

Rows = list[list[str]]  # the first row holds the headings, and the first cell of each row its name

NOTHING = "-"
GAP = 2
_WIDTH_OF_A_PIPE = 120


def screen_width() -> int:
    return shutil.get_terminal_size(fallback=(_WIDTH_OF_A_PIPE, 0)).columns


def on_one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")


def laid_out(rows: Rows, width: int) -> list[str]:
    """Returns the table's lines. If it is too wide, it is turned on its side where that takes fewer blocks."""
    rows = [list(map(on_one_line, row)) for row in rows]
    upright = _in_blocks(rows, width)
    if is_one_block(upright):
        return upright
    on_its_side = _in_blocks([list(column) for column in zip(*rows, strict=True)], width)
    return min(upright, on_its_side, key=lambda lines: (_overflow(lines, width), lines.count("")))


def is_one_block(lines: list[str]) -> bool:
    return "" not in lines


def _overflow(lines: list[str], width: int) -> int:
    """Counts the lines that the terminal would have to break."""
    return sum(cell_len(line) > width for line in lines)


def _in_blocks(rows: Rows, width: int) -> list[str]:
    """Puts as many columns as fit into each block. Every block repeats the rows' names."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    blocks = [[0]]
    for column in range(1, len(widths)):
        needed = sum(widths[earlier] + GAP for earlier in blocks[-1]) + widths[column]
        if needed > width and len(blocks[-1]) > 1:
            blocks.append([0])
        blocks[-1].append(column)

    lines: list[str] = []
    for block in blocks:
        if lines:
            lines.append("")
        for row in rows:
            cells = [row[column] + " " * (widths[column] + GAP - cell_len(row[column])) for column in block]
            lines.append("".join(cells).rstrip())
    return lines
