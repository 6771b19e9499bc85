"""What the user hears of a fold while it trains."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kitlib._errors import KitError, warn
from kitlib._functions import calling, function_name
from kitlib.config.schedule import peak_rate
from kitlib.hardware.hosts import on_leader, say
from kitlib.inputs.batches import TrainingBatches
from kitlib.inputs.examples import Examples, fold_name
from kitlib.inputs.pipeline import INPUT_REMEDY

Callback = Callable[[dict[str, Any]], object]
_STARVED_SHARE = 0.25
_STARVED_SECONDS = 1.0


class Reporter:
    """Only the first host prints, and calls the user's callbacks."""

    def __init__(self, examples: Examples, callbacks: Sequence[Callback]) -> None:
        self._examples = examples
        self._callbacks = callbacks
        self._warned = False

    def fold(self, batches: TrainingBatches) -> None:
        config = batches.config
        rule = "" if config.learning_rate else f" (1.25e-6 × {batches.size})"
        rate = f"peak learning rate {peak_rate(config, batches.size):.3g}{rule}"
        line = (
            f"{fold_name(batches.fold).capitalize()}: steps_per_epoch = {batches.epoch_size} // "
            f"({config.batch_size} × {batches.size // config.batch_size}) = {batches.steps}, "
            f"{'your own schedule' if callable(config.schedule) else rate}"
        )
        if config.fuse:
            how = function_name(config.fuse) if callable(config.fuse) else config.fuse
            line += f". An example is a case of up to {batches.width} images, fused by {how!r}"
        say("\n  ".join([line, *self._examples.describe_external(batches.training_rows)]))

    def epoch(self, row: dict[str, Any], epochs: int, metric: str) -> None:
        line = f"  epoch {row['epoch']}/{epochs}  loss {row['loss']:.4f}"
        waiting = row["input_wait"]
        if row["val_score"] is not None:
            line += f"  val_loss {row['val_loss']:.4f}  {metric} {row['val_score']:.4f}"
        if row.get("skipped_steps"):
            line += f"  {row['skipped_steps']} step(s) skipped for overflow"
        say(f"{line}  {row['images_per_second']:,.0f} images/s, {waiting:.0%} waiting for input")
        if waiting > _STARVED_SHARE and waiting * row["seconds"] > _STARVED_SECONDS and not self._warned:
            self._warned = True
            warn(
                f"Input is the bottleneck: the devices waited for it {waiting:.0%} of "
                f"{fold_name(row['fold'])}, epoch {row['epoch']}. {INPUT_REMEDY} See kit.diagnose."
            )
        for callback in self._callbacks:
            on_leader(partial(_call_back, callback, dict(row)))


def _call_back(callback: Callback, row: dict[str, Any]) -> None:
    """Only slips become KitErrors. Any other exception, such as Optuna's TrialPruned, is a way to stop."""
    with calling("callbacks", (TypeError, LookupError, NameError, AttributeError)):
        callback(row)


def overflowed(title: str) -> KitError:
    return KitError(
        f"The numbers of {title} keep overflowing float16, so the run has stopped. Earlier epochs are saved. "
        'Set precision="float32" or a lower learning_rate, check any loss function of your own, and pass '
        "overwrite=True or a new `out`."
    )


def diverged(what: str) -> KitError:
    return KitError(
        f"{what}, so the run has stopped. Earlier epochs are saved. Lower learning_rate or set clip_norm, "
        "check any loss function of your own, and pass overwrite=True or a new `out`."
    )
