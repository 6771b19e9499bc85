"""How reports and progress look in a terminal and in a notebook."""

import sys
from html import escape

import pandas as pd
from tqdm import tqdm


def progress(title: str, total: int, unit: str, *, shown: bool = True) -> tqdm:
    """A bar of plain text, which needs no widgets and leaves nothing in a saved notebook or a log."""
    is_watched = sys.stdout.isatty() or "ipykernel" in sys.modules
    options = {"file": sys.stdout, "leave": False, "delay": 1, "mininterval": 2}
    return tqdm(desc=title, total=total, unit=f" {unit}", disable=not (shown and is_watched), **options)


class Report:
    """Shows itself as a title, then sentences and tables. All text is escaped in HTML."""

    def _sections(self) -> list[str | pd.DataFrame]:
        """The title first. Tables are shown without their index."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n".join(
            part if isinstance(part, str) else part.to_string(index=False, float_format=_number, na_rep="")
            for part in self._sections()
        )

    def _repr_html_(self) -> str:
        title, *parts = self._sections()
        # Notebooks typeset text between dollar signs unless it is in these classes.
        html = ['<div class="tex2jax_ignore mathjax_ignore">', f"<p><b>{escape(str(title))}</b></p>"]
        for part in parts:
            if isinstance(part, str):
                html.append(f"<p>{escape(part)}</p>")
            else:
                html.append(part.to_html(index=False, escape=True, border=0, float_format=_number, na_rep=""))
        return "\n".join([*html, "</div>"])


def as_html(report: Report) -> str:
    return report._repr_html_()


def _number(value: float) -> str:
    return f"{value:.4f}"
