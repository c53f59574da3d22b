"""For terminals, scripts and logs."""

from collections.abc import Iterable

from nbenv._base.escape import printable
from nbenv._machine.report_records import Problem
from nbenv._ui import sections
from nbenv._ui.sections import SECTIONS, Page, Row

_LABEL_WIDTH = 10


def page_text(page: Page, *, details: bool = False) -> str:
    blocks = [
        printable(f"nbenv: {sections.join(*sections.summary(page))}  [{sections.status(page)[1]}]"),
        problems_text(page.report.problems),
        *(_rows_text(section.rows(page)) for section in SECTIONS if not section.is_detail),
    ]
    if details:
        blocks.append(_rows_text(sections.detail_rows(page)))
    return "\n\n".join(filter(None, blocks))


def problems_text(problems: Iterable[Problem]) -> str:
    rows = []
    for problem in problems:
        rows.append(Row(sections.problem_label(problem), [f"{problem.message} [{problem.code}]"]))
        rows.append(Row("  Fix", [problem.fix]))
    return _rows_text(rows)


def _rows_text(rows: Iterable[Row]) -> str:
    return "\n".join(printable(f"{row.label:<{_LABEL_WIDTH}} {_row_text(row)}").rstrip() for row in rows)


def _row_text(row: Row) -> str:
    if row.verdict:
        return f"{row.path}  [{': '.join(filter(None, (row.verdict[1], row.text)))}]"
    return sections.join(row.path, row.text, row.amount)
