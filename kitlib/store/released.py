"""How earlier formats knew their own files, their starting weights and configs. None of this may change."""

import hashlib
import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from kitlib._files import file_checksum
from kitlib.config.augment import Augment
from kitlib.config.config import Config, with_waits_limited

_UNSTAMPED = {"batch_size", "weights", "metric", "case_pool", "ensemble", "tta", "tta_views"}
_UNSTAMPED |= {"micro_batch_size", "remat"}


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """A run.json of format 1 or 2 as one of format 3."""
    config = dict(stored["config"])
    task = stored["targets"]
    defaults = Config().to_dict()
    stamped = {name: value for name, value in config.items() if name not in _UNSTAMPED}
    chosen = {name: value for name, value in stamped.items() if value != defaults[name]}
    plain = {name: value for name, value in chosen.items() if not isinstance(value, dict)}
    stamp = _digest(json.dumps([plain, sorted(chosen), stored["global_batch"]], sort_keys=True))
    numbered = task["task"] == "binary" and any(name[-1].isdigit() for name in task["classes"])
    if numbered and isinstance(config["class_weights"], dict):  # 0 and 1 were positions.
        weights = config["class_weights"]
        spelling = dict(zip(("0", "1"), task["classes"], strict=True))
        config["class_weights"] = {spelling.get(name, name): weight for name, weight in weights.items()}
    added_in_2: dict[str, Any] = {"test_case": None, "asked": None, "other_metric": {}}
    return {**added_in_2, **stored, "config": with_waits_limited(config), "start": None, "stamps": [stamp]}


def config_text(config: Config) -> str:
    """The config as format 3 wrote it. Kept features, and its `baseline` folders, are known by this text."""
    settings = config.to_dict() | {"remat": config.remat is True}
    if not config.mask_loss:
        del settings["mask_loss"]
    return json.dumps({"version": 3, **settings}, indent=1)


def weights_digest(start: Config | Path) -> str:
    """The digest that those formats stored of an earlier run's config, or of a local file or folder."""
    if isinstance(start, Path):
        return file_checksum(start) if start.is_file() else _digest(start.name)
    later = {"digest"}
    for settings, last in ((Config, "ensemble"), (Augment, "function")):
        names = [field.name for field in fields(settings)]
        later |= set(names[names.index(last) + 1 :])

    def without_later(settings: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in settings.items() if name not in later}

    text = start.replace(weights=None).to_json()
    first = json.loads(text, object_hook=without_later)
    return _digest(json.dumps({**first, "version": 1}, indent=1))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
