"""Plots of out-of-fold predictions. A member is a run, a blend, a stack or a pair of files."""

from typing import TYPE_CHECKING

import numpy as np

from kitlib._arguments import whole_number
from kitlib._errors import KitError
from kitlib.data.ids import bare_ids
from kitlib.data.images.decoding import decode_image
from kitlib.data.records.records import Records, check_records, stored_images
from kitlib.data.tables.table import FOLD, Table, task_of
from kitlib.plots._style import BLUE, GREY, ORANGE, new_figure, picture_grid, plain
from kitlib.scoring import intervals
from kitlib.scoring.combining.combined import Blend
from kitlib.scoring.ensemble import ranks
from kitlib.scoring.members import MemberLike, Members
from kitlib.scoring.pool import Pool, line_up
from kitlib.tasks.formulas import MIN_TPR, has_both_classes
from kitlib.tasks.metrics import TITLES, score, score_matrix

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_NAMED = 12


def roc(member: MemberLike, table: Table | None = None) -> "Figure":
    """The pooled out-of-fold ROC curve, with the pAUC region shaded. Several classes get a curve each.

    Args:
        member: A run, a blend, a stack or a file of out-of-fold predictions.
        table: Labels and groups, for files that lack them.

    Returns:
        The figure.

    >>> figure = kit.plots.roc(run)
    """
    from sklearn.metrics import roc_curve

    pool = line_up([member], table)
    y, pred, binary = pool.y > 0.5, pool.predictions[0], pool.table.task == "binary"
    auc, pauc = (score_matrix(y, pred, metric, task_of(pool.table)) for metric in MIN_TPR)
    columns, floor = np.flatnonzero(has_both_classes(y)), MIN_TPR["pauc"]
    named = not binary and len(columns) <= _MOST_NAMED
    figure, (axis,) = new_figure(8.5 if named else 5.6, 5.2)
    axis.plot([0, 1], [0, 1], color=GREY, linestyle=":", linewidth=1)
    axis.axhline(floor, color=ORANGE, linestyle="--", linewidth=1)
    for place, column in enumerate(columns):
        fpr, tpr, _ = roc_curve(y[:, column], pred[:, column])
        if named:
            area = score(y[:, column], pred[:, column])
            label = f"{area:.4f}  {plain(pool.table.classes[column], 26)}"
            axis.plot(fpr, tpr, label=label, linestyle="-" if place < 10 else "--")
        else:
            axis.plot(fpr, tpr, color=BLUE, alpha=1 if binary else 0.25)
    if binary:
        label = f"pAUC: the area above {floor:.0%}"
        axis.fill_between(
            fpr, floor, tpr, tpr >= floor, interpolate=True, color=ORANGE, alpha=0.35, label=label
        )
        axis.legend(loc="lower right", frameon=False)
    elif named:
        figure.legend(loc="outside right center", title="AUC", frameon=False)
    mean = "" if binary else "mean "
    axis.set_title(f"{plain(pool.members[0].name)}\n{mean}AUC {auc:.4f}, {mean}pAUC {pauc:.4f}")
    axis.set(xlabel="False-positive rate", ylabel="True-positive rate", xlim=(-0.01, 1), ylim=(0, 1.01))
    return figure


def fold_scores(member: MemberLike, table: Table | None = None, *, metric: str | None = None) -> "Figure":
    """The score of each fold and of all rows together, with 95% intervals.

    Args:
        member: A run, a blend, a stack or a file of out-of-fold predictions.
        table: Labels and groups, for files that lack them.
        metric: By default, the member's own.

    Returns:
        The figure.

    >>> figure = kit.plots.fold_scores(run)
    """
    pool = line_up([member], table, metric)
    if FOLD not in pool.table.frame:
        raise KitError(
            f"'{pool.members[0].name}' has no 'fold' column. Add one, or pass a table that has it."
        )
    oof = pool.members[0].pred.reset_index(drop=True).assign(**{pool.table.id: pool.table.ids})
    scores = intervals.fold_scores(pool.table, oof, pool.metric)
    figure, (axis,) = new_figure(8, 1.3 + 0.36 * len(scores))
    labels = []
    for place, (fold, _, value, low, high) in enumerate(scores.itertuples(index=False)):
        pooled = fold in (intervals.POOLED, intervals.RANKED)
        labels.append(fold if pooled else f"fold {fold}")
        axis.plot([low, high], [place, place], color=ORANGE if pooled else BLUE)
        axis.plot(value, place, "o", color=ORANGE if pooled else BLUE)
        if fold == intervals.POOLED:
            axis.axvline(value, color=GREY, linestyle=":", linewidth=1)
        text = "one class" if np.isnan(value) else f"{value:.4f}"
        axis.text(1.02, place, text, transform=axis.get_yaxis_transform(), va="center")
    axis.set_yticks(range(len(labels)), labels)
    unit = "rows" if pool.table.group is None else plain(pool.table.group, 20)
    axis.set(ylim=(len(labels) - 0.5, -0.5), title=plain(pool.members[0].name))
    axis.set_xlabel(f"{TITLES[pool.metric]}, with 95% intervals over {unit}")
    return figure


def correlation(members: Members, table: Table | None = None) -> "Figure":
    """The rank correlation of the members' out-of-fold predictions. Unlike members blend best.

    Args:
        members: As for `blend`.
        table: Labels and groups, for files that lack them.

    Returns:
        The figure.

    >>> figure = kit.plots.correlation([run, run])
    """
    pool = line_up(members, table, "auc", allow_missing_ids=True)
    n, names = len(pool.members), [plain(member.name, 26) for member in pool.members]
    ranked = [
        ranks(pred, one.folds).ravel() for one, pred in zip(pool.members, pool.predictions, strict=True)
    ]
    with np.errstate(invalid="ignore", divide="ignore"):  # A constant member correlates with nothing.
        matrix = np.atleast_2d(np.corrcoef(ranked))
    lowest = float(np.nanmin(matrix, initial=0.9))
    side = min(0.5 * n, 9) + 1 + 0.085 * max(map(len, names))
    figure, (axis,) = new_figure(max(side, 4) + 1.6, max(side, 4))
    image = axis.imshow(matrix, cmap="Blues", vmin=lowest, vmax=1, aspect="auto")
    axis.set_xticks(range(n), names, rotation=45, ha="right", rotation_mode="anchor")
    axis.set_yticks(range(n), names)
    for (row, column), value in np.ndenumerate(matrix if n <= 18 else np.empty((0, 0))):
        colour = "white" if value > (lowest + 1) / 2 else "black"
        axis.text(column, row, f"{value:.2f}", ha="center", va="center", fontsize=8, color=colour)
    figure.colorbar(image, ax=axis)
    figure.suptitle(f"Rank correlation on {len(pool.table):,} out-of-fold rows")
    return figure


def weights(blend: Blend) -> "Figure":
    """A blend's weights, and as dots those chosen without each fold, which show how settled they are.

    Args:
        blend: What `blend` returned.

    Returns:
        The figure.

    >>> figure = kit.plots.weights(kit.blend([run]))
    """
    if not isinstance(blend, Blend):
        raise KitError(f"weights plots a Blend, not a {type(blend).__name__}. Pass what blend(...) returns.")
    final = blend.weights.sort_values(ascending=False, kind="stable")
    by_fold, places = blend.fold_weights.loc[final.index].to_numpy(), np.arange(len(final))
    figure, (axis,) = new_figure(8, 1.6 + 0.36 * len(final))
    axis.barh(places, final, color=BLUE, alpha=0.75, label="chosen on all rows")
    spread = places[:, None] + np.linspace(-0.28, 0.28, by_fold.shape[1])
    axis.scatter(by_fold, spread, s=12, color="black", clip_on=False, label="chosen without one fold")
    for place, weight in enumerate(final):
        axis.text(1.02, place, f"{weight:.2f}", transform=axis.get_yaxis_transform(), va="center")
    axis.set_yticks(places, [plain(name) for name in final.index])
    axis.set(xlabel="Weight", xlim=(0, None), ylim=(len(final) - 0.5, -0.5))
    figure.suptitle(f"Blend weights: held-out {TITLES[blend.metric]} {blend.score:.4f}")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def mistakes(
    member: MemberLike, records: Records, table: Table | None = None, *, count: int = 12
) -> "Figure":
    """The pictures that a member gets most wrong out of fold.

    For a binary target, half are the lowest-scored positives and half the highest-scored negatives.

    Args:
        member: A run, a blend, a stack or a file of out-of-fold predictions.
        records: The training records.
        table: Labels and groups, for files that lack them.
        count: How many to show.

    Returns:
        The figure.

    >>> figure = kit.plots.mistakes(run, train, count=4)
    """
    records, count = check_records(records), whole_number("count", count, 1)
    pool = line_up([member], table)
    place_of = {name: place for place, name in enumerate(bare_ids(records.ids))}
    places = np.array([place_of.get(name, -1) for name in bare_ids(pool.table.ids)])
    if (places < 0).all():
        raise KitError(
            f"These records hold no image that '{pool.members[0].name}' scored. Pass the training records."
        )
    rows = _worst(pool, np.flatnonzero(places >= 0), count)
    pictures = [decode_image(data) for data in stored_images(records).read(places[rows].tolist())]
    captions = [f"{pool.table.ids[row]}\n{_caption(pool, row)}" for row in rows]
    return picture_grid(pictures, captions, f"Worst out-of-fold predictions: {pool.members[0].name}")


def _worst(pool: Pool, candidates: np.ndarray, count: int) -> np.ndarray:
    error = np.abs(pool.y - pool.predictions[0]).max(axis=1)
    order = candidates[np.argsort(-error[candidates], kind="stable")]
    if pool.table.task != "binary":
        return order[:count]
    # Rare positives all get low scores, so by error alone no false alarm would be shown.
    missed, alarms = order[pool.y[order, 0] == 1], order[pool.y[order, 0] == 0]
    missed = missed[: max((count + 1) // 2, count - len(alarms))]
    return np.concatenate([missed, alarms[: count - len(missed)]])


def _caption(pool: Pool, row: int) -> str:
    y, pred, classes = pool.y[row], pool.predictions[0][row], pool.table.classes
    if pool.table.task == "binary":
        return f"label {classes[int(y[0])]}\npred {pred[0]:.3f}"
    if pool.table.task == "multiclass":
        return f"label {classes[y.argmax()]}\npred {classes[pred.argmax()]} {pred.max():.2f}"
    worst = np.abs(y - pred).argmax()
    return f"{classes[worst]}\nlabel {y[worst]:.0f}, pred {pred[worst]:.3f}"
