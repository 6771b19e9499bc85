"""`report`: a member's score, plots and doubtful rows as one page that needs no network."""

import base64
import io
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from kitlib._arguments import check_type, local_path
from kitlib._display import Report, as_html
from kitlib._errors import KitError
from kitlib._files import PathLike, write_bytes
from kitlib.data.records.records import Records, check_records
from kitlib.members.base import Member
from kitlib.members.suspects import suspects
from kitlib.plots._style import BLUE, ORANGE, new_figure, plain
from kitlib.plots.scores import confusion, fold_scores, mistakes, predicted, roc

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Parts = Mapping[str, "Report | Figure"]
Point = tuple[float, float]  # Seconds, and a score.
_SUSPECTS = 20
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }}
img {{ max-width: 100% }}
table {{ display: block; overflow-x: auto; border-collapse: collapse }}
th, td {{ padding: 0.15rem 0.7rem; text-align: left; border-bottom: 1px solid #ddd }}
td {{ white-space: nowrap }}
</style>
<h1>{title}</h1>
{body}
</html>
"""


@dataclass(frozen=True, repr=False)
class Section(Report):
    title: str
    parts: list[str | pd.DataFrame]

    def _sections(self) -> list[str | pd.DataFrame]:
        return [self.title, *self.parts]


def report(member: Member, out: PathLike, records: Records | None = None) -> Path:
    """Write one HTML page about a member: its score, the plots for its task, and its first suspects.

    Args:
        member: Any member that has out-of-fold predictions.
        out: The file to write, such as "report.html". It holds its pictures, and so works offline. A
            notebook also shows it in place.
        records: The training records. With them, the page shows the worst mistakes as pictures.

    Returns:
        The file's path.

    >>> kit.report(run, "report.html", train).name
    'report.html'
    """
    check_type("member", member, Member, "a member", "Pass a run, a probe, a blend or a stack.")  # type: ignore[type-abstract]
    path = local_path("out", out)
    write_page(member, path, None if records is None else check_records(records), {})
    return path


def write_page(member: Member, path: Path, records: Records | None, more: Parts) -> None:
    """`more` are further parts by their headings, which follow the score. A notebook shows the page too."""
    html = _page(member, records, more)
    write_bytes(path, html.encode())
    if "ipykernel" in sys.modules and sys.modules["IPython"].get_ipython():
        from IPython.display import display

        # In a frame, so that the page's style stays out of the notebook's.
        frame = f'<iframe sandbox srcdoc="{escape(html)}" style="width: 100%; height: 40rem"></iframe>'
        display({"text/html": frame, "text/plain": str(path)}, raw=True)


def _page(member: Member, records: Records | None, more: Parts) -> str:
    doubtful = suspects(member).head(_SUSPECTS)
    plots: dict[str, Callable[[], Figure]] = {
        "The score of each fold": partial(fold_scores, member),
        "The ROC curve": partial(roc, member),
        "Which classes are confused": partial(confusion, member),
        "Predicted against true": partial(predicted, member),
    }
    if records is not None:
        plots["The worst mistakes"] = partial(mistakes, member, records)

    parts = {"The score": as_html(member)}
    for name, part in more.items():
        parts[name] = as_html(part) if isinstance(part, Report) else _picture(part, name)
    for name, plot in plots.items():
        with suppress(KitError):  # Each plot refuses the tasks that it does not suit.
            parts[name] = _picture(plot(), name)
    first = Section("The rows whose labels the held-out predictions contradict most firmly", [doubtful])
    parts["Suspects"] = as_html(first)
    body = "\n".join(f"<h2>{escape(name)}</h2>\n{html}" for name, html in parts.items())
    return _PAGE.format(title=escape(f"Report on {member.name}"), body=body)


def score_over_time(trials: Sequence[Point], entries: Sequence[Point], metric: str) -> "Figure":
    """A dot for each trial, and a line for the entry."""
    figure, (axis,) = new_figure(7, 3.5)
    end = max(seconds for seconds, _ in (*trials, *entries))
    seconds, scores = np.transpose([*entries, (end, entries[-1][1])])
    axis.step(seconds / 60, scores, where="post", color=BLUE, label="the entry, on all rows")
    seconds, scores = np.transpose(trials)
    axis.scatter(seconds / 60, scores, color=ORANGE, label="a trial, on its own folds", zorder=3)
    axis.set(xlabel="minutes", ylabel=f"held-out {plain(metric)}", xlim=(0, None))
    axis.legend(frameon=False)
    return figure


def _picture(figure: "Figure", description: str) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png")
    encoded = base64.b64encode(png.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{encoded}">'
