"""The HTML page of a finding."""

from collections.abc import Mapping
from contextlib import suppress
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from bilevel.audits.export import FORMAT, VERSION, as_text
from bilevel.audits.reports import rankings, wording
from bilevel.audits.reports.chart import chart
from bilevel.audits.reports.facts import FindingFacts
from bilevel.audits.search.moves import CandidateMoves
from bilevel.audits.tables.columns import require_columns
from bilevel.audits.tables.origin import CONDITIONS, SourceFile
from bilevel.errors import NoResponseError

#: The rows and the changed cells that the page lists; the JSON has the rest.
_MOST_LISTED = 2000
#: The columns, and the rows outside the attack, that it discusses.
_MOST_RANKED = 10
#: The characters that fit across a printed page. A wider table is printed as a block for each row.
_PRINTED_WIDTH = 90


def render(found: FindingFacts, show: list[Any], command: str | None, python: list[str]) -> str:
    """Return the page. Everything that comes from the user is escaped."""
    model, goal, ranking = found.audited, found.target, found.row_ranking
    require_columns(model.source, show, "show")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(files(__package__).joinpath("page.html.j2").read_text("utf-8"))
    # A classifier's score could be taken for a probability.
    number = "loss" if found.goal == "loss" else "estimate" if found.before.label is None else "score"
    level = f"{100 * (1 - found.alpha):.10g}%"
    return template.render(
        found=found,
        verdict=wording.verdict(found),
        generator=f"{FORMAT} {VERSION}",
        file=str(SourceFile.of(model.source)),
        conditions=model.source.attrs.get(CONDITIONS, ()),
        number=number,
        level=level,
        measures=(
            (number, "estimate", "{:.4g}"),
            ("standard error", "se", "{:.4g}"),
            (f"{level} confidence interval", "interval", "{0[0]:.4g} to {0[1]:.4g}"),
            ("p-value", "p_value", "{:.3g}"),
            ("predicted class", "label", "{}"),
        ),
        label_name=model.source.index.name or "row",
        is_numbered=bool(SourceFile.of(model.source)) and model.source.index.name is None,
        unit="rows" if found.groups is None else "groups",
        done={"drop": "dropped", "flip": "relabelled", "edit": "edited", "insert": "inserted"}[found.threat],
        plot=chart(found.curve, None if goal.is_open else goal.cut) if found.count else None,
        **_listings(found, show),
        unedited=_without_edits(found) if found.threat == "edit" and found.count else [],
        typical=_typical_values(found) if found.threat != "edit" and found.count else [],
        runners_up=list(
            ranking.estimate[~ranking.in_attack & (ranking.share > 0)].head(_MOST_RANKED).items()
        ),
        command=command,
        python="\n".join(python),
    )


def _listings(found: FindingFacts, show: list[Any]) -> dict[str, Any]:
    """Return the attack's rows and its changed cells, with each cell as it was typed."""
    model, positions = found.audited, found.positions[:_MOST_LISTED]
    source, attacked = model.source, model.source if found.attacked is None else found.attacked
    # The columns that matter most come first, where a narrow screen shows them.
    names = [
        *model.response,
        *found.column_ranking.index,
        *model.table.columns.difference(model.unread, sort=False),
        *show,
    ]
    names = list(dict.fromkeys(names))
    text = as_text((attacked if found.threat == "insert" else source).iloc[positions])
    spell, place = SourceFile.of(source).spell, {position: k for k, position in enumerate(positions)}
    changes = [
        (source.index[i], source.columns[j], text.iat[place[i], j], spell(attacked.iloc[[i], j])[0])
        for i, j in found.edited_cells[:_MOST_LISTED]
    ]
    widths = [max([len(str(name)), *map(len, text[name])]) + 2 for name in names]
    return {
        "names": names,
        "rows": list(zip(found.rows, text[names].to_numpy(), strict=False)),
        "changes": changes,
        "is_wide": sum(widths) + max(map(len, map(str, found.rows)), default=0) > _PRINTED_WIDTH,
    }


def _without_edits(found: FindingFacts) -> list[tuple[Any, float]]:
    """Refit with each of the leading columns put back as it was."""
    assert found.moves.new is not None
    model, new, estimates = found.audited, found.moves.new.iloc[found.chosen], []
    edited = {model.source.columns[j] for _, j in found.edited_cells}
    for name in [name for name in found.column_ranking.index if name in edited][:_MOST_RANKED]:
        version = new.copy()
        version[name] = model.table[name].iloc[new.index].array
        with suppress(NoResponseError):
            moves = CandidateMoves.adding(model, found.attacker.consistent(version), replace=True)
            estimates.append((name, moves.fit(np.ones(moves.size)).value))
    return estimates if len(edited) > 1 else []


def _typical_values(found: FindingFacts) -> list[tuple[Any, ...]]:
    """Return the leading columns, each with its typical value in the attack's rows and in all."""
    model = found.audited
    rows = (found.attacked if found.threat == "insert" and found.attacked is not None else model.source).iloc[
        found.positions
    ]
    spell = SourceFile.of(model.source).spell
    return [
        (
            name,
            *(spell(pd.Series([rankings.typical(model, table[name])]))[0] for table in (rows, model.table)),
        )
        for name in found.column_ranking.index[:_MOST_RANKED]
    ]


def python_lines(subject: str, keywords: Mapping[str, Any], setup: tuple[str, ...]) -> list[str]:
    """Return a script that repeats the audit. What has no literal, such as a table, goes by its name."""
    written = [
        f"{name}={value!r}" if _is_literal(value) else f"{name}={name}" for name, value in keywords.items()
    ]
    return [
        "import bilevel as bl",
        *setup,
        f"found = bl.audit({', '.join([subject, *written])})",
        "print(found)  # found.attacked is the table to refit",
    ]


def _is_literal(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return len(value) <= 100 and all(
            map(_is_literal, value.items() if isinstance(value, dict) else value)
        )
    return type(value) in (str, int, bool) or (type(value) is float and np.isfinite(value))
