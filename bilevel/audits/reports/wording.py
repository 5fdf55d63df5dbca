"""A finding in plain words."""

from collections.abc import Sequence
from typing import Any

from bilevel.audits.model import AuditedModel
from bilevel.audits.reports.facts import FindingFacts

_DEEDS = {"drop": "dropping", "flip": "flipping the label in", "edit": "editing", "insert": "inserting"}


def counted(count: int, unit: str) -> str:
    """Return "1 row" or "2 rows"."""
    return f"{count:,} {unit}{'' if count == 1 else 's'}"


def listed(items: Sequence[Any], most: int) -> str:
    """Return the first few items, and a count of the rest."""
    rest = f", and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + rest


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey or hide, such as a cell's colour codes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def left_out(model: AuditedModel) -> str:
    """Say how many rows the model does not use, and why."""
    rows = model.source[model.table.columns].reset_index(drop=True).drop(index=model.used)
    gaps = rows.isna()
    causes = [f"{count:,} with no {name!r}" for name, count in gaps.sum().items() if count]
    if others := int((~gaps.any(axis=1)).sum()):
        causes.append(f"{others:,} with a weight of 0 or an undefined term")
    return f"{counted(len(rows), 'row')} left out: {listed(causes, 5)}."


def summary(found: FindingFacts) -> str:
    """Return the verdict and a few labelled lines, for a terminal."""
    lines = [("model", f"{found.model}; {found.n_rows:,} rows"), ("before", found.before.describe())]
    if found.count and found.after is not None:
        lines.append(("after", f"{found.after.describe()}, refitted by {found.audited.engine}"))
        unit, labels = ("rows", found.rows) if found.groups is None else ("groups", found.groups)
        lines.append((unit, listed(labels, 20)))
    if not found.target.is_open:
        lines.append(("proof", found.proof))
    lines += [("note", note) for note in found.notes]
    return "\n".join(map(printable, [verdict(found), *(f"{label:<7} {text}" for label, text in lines)]))


def verdict(found: FindingFacts) -> str:
    """Say what suffices and what is needed. Only a proof lets it say that nothing does."""
    unit, deed, effect = "row" if found.groups is None else "group", _DEEDS[found.threat], _effect(found)
    limit = counted(found.max_rows, unit)
    if found.count == 0:
        state = "not " * (found.goal == "significance") + _significant(found)
        return f"No change is needed: {found.subject} is {state} to begin with."
    if found.status == "infeasible":
        within = ", within the columns' ranges," if found.threat in ("edit", "insert") else ""
        return f"Proved: {deed} up to {limit}{within} cannot {effect}."
    if found.count is None:
        return (
            f"No way was found to {effect} by {deed} up to {limit}. "
            f"That does not prove that there is none; it takes at least {counted(found.lower_bound, unit)}."
        )
    size = counted(found.count, unit)
    if found.target.is_open:
        outlook = (
            f"Nothing within {limit} is worse." if found.status == "optimal" else "Worse may be possible."
        )
        return (
            f"{deed.capitalize()} {size} can {effect} from {found.before:.4g} to {found.after:.4g}. {outlook}"
        )
    percent = 100 * len(found.rows) / found.n_rows
    share = f"{percent:{'.2g' if percent < 10 else '.0f'}}% of the rows"
    least = f"The minimum is between {found.lower_bound:,} and {found.count:,}."
    least = "That is the proved minimum." if found.status == "optimal" else least
    return f"{deed.capitalize()} {size} ({share}) can {effect}. {least}"


def _significant(found: FindingFacts) -> str:
    return f"significantly different from {found.target.cut:g}" if found.target.cut else "significant"


def _effect(found: FindingFacts) -> str:
    goal, subject = found.target, found.subject
    if goal.name == "loss":
        return f"raise {subject}" + (
            "" if goal.is_open else f" by {100 * (goal.cut / found.before - 1):.3g}%"
        )
    if found.before.label is not None:
        return "flip the prediction"
    if goal.name == "significant":
        return f"make {subject} {_significant(found)}"
    if goal.name == "prediction" or goal.cut:
        side = "below" if goal.side > 0 else "above"
        return {
            "significance": f"make {subject} no longer {_significant(found)}",
            "opposite": f"move {subject} significantly {side} {goal.cut:g}",
        }.get(goal.name, f"move {subject} across {goal.cut:g}")
    return {
        "sign": f"flip the sign of {subject}",
        "significance": f"make {subject} insignificant",
        "opposite": f"make {subject} significant with the opposite sign",
    }[goal.name]
