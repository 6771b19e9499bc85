"""Write the tables of docs/settings.md from the docstrings of Config and Augment, which are their source."""

import inspect
import json
import re

import kitlib as kit
from tools.generated import renew
from tools.notebook_files import ROOT

PAGE = ROOT / "docs" / "settings.md"


def tables() -> dict[str, str]:
    """A table for each titled block of settings in the docstrings."""
    found = {}
    for settings in (kit.Config, kit.Augment):
        for title, block in re.findall(
            r"^(\w[\w ]*):\n((?: {4}.*\n)+)", f"{inspect.getdoc(settings)}\n", re.M
        ):
            lines = ["| Setting | Default | Meaning |", "|---|---|---|"]
            for names, text in re.findall(r"^ {4}(\w[\w, ]*): (.*(?:\n {8}.*)*)", block, re.M):
                defaults = dict.fromkeys(_shown(getattr(settings, name)) for name in names.split(", "))
                meaning = re.sub(r'(?<![`=])("[^"]+"|\bNone\b)(?!`)', r"`\1`", " ".join(text.split()))
                lines.append(f"| `{names.replace(', ', '`, `')}` | {', '.join(defaults)} | {meaning} |")
            found[title] = "\n".join(lines)
    return found


def generate() -> str:
    text = PAGE.read_text(encoding="utf-8")
    for title, table in tables().items():
        before, after = text.split(marker := f"<!-- settings: {title} -->\n")
        text = before + marker + table + "\n" + re.sub(r"\A(\|.*\n)*", "", after)
    return text


def _shown(default: object) -> str:
    return f"`{json.dumps(default) if isinstance(default, str) else default}`"


if __name__ == "__main__":
    renew(PAGE, generate(), "settings_page")
