"""Results as bar charts: a panel for each pass of each table."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.case import SUBJECT
from benchmarks.results import Outcome, Results, contenders_of, passes_of

OUR_COLOUR = "#d55e00"
OTHER_COLOURS = ["#0072b2", "#999999", "#009e73", "#56b4e9", "#cc79a7", "#e69f00"]


def _draw(axes: Axes, outcomes: list[Outcome], name: str, unit: str, colours: dict[str, str]) -> None:
    contenders = contenders_of(outcomes, name)
    height = 0.8 / len(contenders)
    for slot, who in enumerate(contenders):
        bars = {row: f.value for row, o in enumerate(outcomes) if (f := o.of_pass(name).get(who))}
        centres = [row - 0.4 + (slot + 0.5) * height for row in bars]
        axes.barh(centres, list(bars.values()), height, label=who, color=colours[who])
    axes.set_yticks(range(len(outcomes)), [outcome.case for outcome in outcomes], fontsize=8)
    axes.set_ylim(len(outcomes) - 0.5, -0.5)
    axes.set_xlabel(f"{name}, {unit} ({'more' if unit.endswith('/s') else 'less'} is better)")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=len(contenders), frameon=False, fontsize=8)
    axes.spines[["top", "right"]].set_visible(False)


def save(results: Results, path: Path) -> bool:
    """Returns False if there is nothing to draw."""
    tables = {name: outcomes for name, outcomes in results.tables().items() if passes_of(outcomes)}
    if not tables:
        return False
    heights = [1.3 + 0.33 * len(outcomes) for outcomes in tables.values()]
    figure = Figure(figsize=(12, sum(heights)), layout="constrained")
    strips = figure.subfigures(len(tables), 1, height_ratios=heights, squeeze=False)[:, 0]
    for strip, (table, outcomes) in zip(strips, tables.items(), strict=True):
        passes = passes_of(outcomes)
        others = dict.fromkeys(
            who for name in passes for who in contenders_of(outcomes, name) if who != SUBJECT
        )
        colours = {SUBJECT: OUR_COLOUR} | dict(zip(others, OTHER_COLOURS, strict=False))
        strip.suptitle(f"{table}: {results.captions[table]}", fontsize=9)
        panels = strip.subplots(1, len(passes), sharey=True, squeeze=False)[0]
        for axes, (name, unit) in zip(panels, passes.items(), strict=True):
            _draw(axes, outcomes, name, unit, colours)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    return True
