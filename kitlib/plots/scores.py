"""Plots of out-of-fold predictions. They take any member, or its files.

A run of some folds is plotted on those, and the title says which.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from kitlib._arguments import whole_number
from kitlib._errors import KitError
from kitlib.data.ids import bare_ids
from kitlib.data.images.decoding import decode_image
from kitlib.data.records.records import Records, check_records, stored_images
from kitlib.data.tables.table import FOLD, Table, hard_labels, target_columns, task_of
from kitlib.members.combining.blend import Blend
from kitlib.members.entrants import MemberLike, Members
from kitlib.members.pool import Pool, line_up
from kitlib.plots._style import (
    BLUE,
    GREY,
    MOST_PICTURES,
    ORANGE,
    lines_of_pictures,
    new_figure,
    picture_grid,
    plain,
)
from kitlib.runs.gradcam import shown_cases
from kitlib.runs.run import Run
from kitlib.scoring import intervals
from kitlib.scoring.ensemble import ranks
from kitlib.tasks.formulas import MIN_TPR, has_both_classes
from kitlib.tasks.kinds import Ordinal
from kitlib.tasks.metrics import Metric, as_metric, score, score_matrix

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_NAMED = 12
_MOST_CLASSES = 30
_IN_A_CELL: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": 8}


def roc(member: MemberLike, table: Table | None = None) -> "Figure":
    """The pooled out-of-fold ROC curve, with the pAUC region shaded. Several classes get a curve each.

    Args:
        member: Any member, or a file of out-of-fold predictions.
        table: Labels and groups, for files that lack them.

    Returns:
        The figure.

    >>> figure = kit.plots.roc(run)
    """
    from sklearn.metrics import roc_curve

    pool = line_up([member], table, allow_parts=True).on("rank")
    if task_of(pool.table).scaled:
        raise KitError(f"A target that is {pool.table.task} has no ROC curve. Use plots.predicted.")
    y = hard_labels(pool.table)
    pred = pool.predictions[0]
    binary = pool.table.task == "binary"
    auc, pauc = (score_matrix(y, pred, metric, task_of(pool.table)) for metric in MIN_TPR)
    columns = np.flatnonzero(has_both_classes(y))
    floor = MIN_TPR["pauc"]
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
        shading = {"interpolate": True, "color": ORANGE, "alpha": 0.35}
        axis.fill_between(fpr, floor, tpr, tpr >= floor, label=label, **shading)
        axis.legend(loc="lower right", frameon=False)
    elif named:
        figure.legend(loc="outside right center", title="AUC", frameon=False)
    mean = "" if binary else "mean "
    axis.set_title(f"{_title(pool)}\n{mean}AUC {auc:.4f}, {mean}pAUC {pauc:.4f}")
    axis.set(xlabel="False-positive rate", ylabel="True-positive rate", xlim=(-0.01, 1), ylim=(0, 1.01))
    return figure


def confusion(member: MemberLike, table: Table | None = None) -> "Figure":
    """How often each true class or grade is predicted as each other, out of fold.

    Of more than 30 classes, those with the most mistakes are shown. Several labels get a row each, with its
    hits, misses and false alarms.

    Args:
        member: Any member, or a file of out-of-fold predictions.
        table: Labels and groups, for files that lack them.

    Returns:
        The figure.

    >>> figure = kit.plots.confusion(run)
    """
    pool = line_up([member], table, allow_parts=True).on("label")
    task = task_of(pool.table)
    if task.name == "regression":
        raise KitError("A regression has no classes to confuse. Use plots.predicted.")
    true, chosen = task.true_and_chosen(pool.y, pool.predictions[0])
    shown = np.sort(np.argsort(-(true != chosen).sum(axis=0), kind="stable")[:_MOST_CLASSES])
    true = true[:, shown]
    chosen = chosen[:, shown]
    rows = columns = [plain(task.classes[place], 18) for place in shown]
    if task.name == "multilabel":
        columns = ["found", "missed", "false alarm"]
        counts = np.column_stack([part.sum(axis=0) for part in (true & chosen, true > chosen, true < chosen)])
    else:
        counts = true.T.astype("float64") @ chosen
    # By the share of its row, so that a rare class is as plain as a common one.
    shares = counts / np.maximum((counts if columns != rows else true.T).sum(axis=1, keepdims=True), 1)
    margin = 1.4 + 0.08 * max(map(len, rows))
    width, height = (max(0.42 * len(side), 3.2) + margin for side in (columns, rows))
    figure, (axis,) = new_figure(width, height)
    axis.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for row, column in zip(*np.nonzero(counts), strict=True):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axis.text(column, row, f"{counts[row, column]:.0f}", color=colour, **_IN_A_CELL)
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if max(map(len, columns)) > 3 else {}
    axis.set_xticks(range(len(columns)), columns, **slant)
    axis.set_yticks(range(len(rows)), rows)
    axis.set(xlabel="Predicted", ylabel="Label" if columns != rows else "True")
    cut = f"\nthe {len(rows)} of {len(task.classes):,} with most mistakes"
    figure.suptitle(_title(pool) + (cut if len(rows) < len(task.classes) else ""))
    return figure


def predicted(member: MemberLike, table: Table | None = None) -> "Figure":
    """Out-of-fold predictions against the true numbers or grades. Up to 12 targets get a panel each.

    Args:
        member: Any member, or a file of out-of-fold predictions.
        table: Labels and groups, for files that lack them.

    Returns:
        The figure.

    >>> rows = table.frame[["image_name"]].assign(mass=range(len(table)))
    >>> oof = rows.assign(pred=rows["mass"] / 2)
    >>> figure = kit.plots.predicted(oof, kit.read_table(rows, "image_name", "mass", task="regression"))
    """
    pool = line_up([member], table, allow_parts=True).on()
    task = task_of(pool.table)
    if not task.scaled:
        raise KitError(f"A target that is {task.name} has no true numbers. Use plots.confusion or plots.roc.")
    names = target_columns(pool.table)[:_MOST_NAMED]
    columns = min(len(names), 3)
    rows = -(-len(names) // columns)
    figure, axes = new_figure(max(3.6 * columns, 5), max(3.5 * rows, 4.8), rows, columns)
    for axis, name, y, pred in zip(axes, names, pool.y.T, pool.predictions[0].T, strict=False):
        x = y
        ends = [y.min(), y.max()]
        if isinstance(task, Ordinal):  # Spread out, since all of a grade would lie on one line.
            x = y + np.random.default_rng(0).uniform(-0.2, 0.2, len(y)) * np.diff(task.grades).min()
            if len(task.classes) <= _MOST_NAMED:
                axis.set_xticks(task.grades, [plain(grade, 10) for grade in task.classes])
        axis.scatter(x, pred, s=8, color=BLUE, alpha=np.clip(600 / len(y), 0.05, 0.7), linewidths=0)
        axis.plot(ends, ends, color=ORANGE, linewidth=1)
        error = score(y, pred, "rmse")
        axis.set(xlabel=f"True {plain(name, 24)}", ylabel="Predicted", title=f"RMSE {error:.4g}")
    for axis in axes[len(names) :]:
        axis.set_axis_off()
    figure.suptitle(_title(pool))
    return figure


def fold_scores(
    member: MemberLike, table: Table | None = None, *, metric: str | Metric | None = None
) -> "Figure":
    """The score of each fold and of all rows together, with 95% intervals.

    Args:
        member: Any member, or a file of out-of-fold predictions.
        table: Labels and groups, for files that lack them.
        metric: By default, the member's own.

    Returns:
        The figure.

    >>> figure = kit.plots.fold_scores(run)
    """
    pool = line_up([member], table, metric, allow_parts=True).as_scored()
    if FOLD not in pool.table.frame:
        raise KitError(f"'{pool.members[0].name}' has no 'fold' column. Add one, or pass a table with it.")
    oof = pool.members[0].pred.reset_index(drop=True).assign(**{pool.table.id: pool.table.ids})
    scores = intervals.fold_scores(pool.table, oof, pool.metric)
    figure, (axis,) = new_figure(8, 1.3 + 0.36 * len(scores))
    labels = []
    for place, (fold, _, value, low, high, *_) in enumerate(scores.itertuples(index=False)):
        pooled = fold in (intervals.POOLED, intervals.RANKED)
        labels.append(fold if pooled else f"fold {fold}")
        axis.plot([low, high], [place, place], color=ORANGE if pooled else BLUE)
        axis.plot(value, place, "o", color=ORANGE if pooled else BLUE)
        if fold == intervals.POOLED:
            axis.axvline(value, color=GREY, linestyle=":", linewidth=1)
        text = "one class" if np.isnan(value) else f"{value:.4f}"
        axis.text(1.02, place, text, transform=axis.get_yaxis_transform(), va="center")
    axis.set_yticks(range(len(labels)), labels)
    unit = plain(pool.table.group or pool.images.case or "rows", 20)
    axis.set(ylim=(len(labels) - 0.5, -0.5), title=_title(pool))
    direction = "" if pool.metric.higher_is_better else " (lower is better)"
    axis.set_xlabel(f"{plain(pool.metric.title)}{direction}, with 95% intervals over {unit}")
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
    pool = line_up(members, table, "auc", allow_missing_ids=True, allow_parts=True).on("rank")
    n = len(pool.members)
    names = [plain(member.name, 26) for member in pool.members]
    ranked = [
        ranks(pred, member.folds).ravel() for pred, member in zip(pool.predictions, pool.members, strict=True)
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
        axis.text(column, row, f"{value:.2f}", color=colour, **_IN_A_CELL)
    figure.colorbar(image, ax=axis)
    part = pool.part and f" of {pool.part}"
    figure.suptitle(f"Rank correlation on {len(pool.table):,} out-of-fold rows{part}")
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
    by_fold = blend.fold_weights.loc[final.index].to_numpy(float)
    places = np.arange(len(final))
    figure, (axis,) = new_figure(8, 1.6 + 0.36 * len(final))
    axis.barh(places, final, color=BLUE, alpha=0.75, label="chosen on all rows")
    spread = places[:, None] + np.linspace(-0.28, 0.28, by_fold.shape[1])
    axis.scatter(by_fold, spread, s=12, color="black", clip_on=False, label="chosen without one fold")
    for place, weight in enumerate(final):
        axis.text(1.02, place, f"{weight:.2f}", transform=axis.get_yaxis_transform(), va="center")
    axis.set_yticks(places, [plain(name) for name in final.index])
    axis.set(xlabel="Weight", xlim=(0, None), ylim=(len(final) - 0.5, -0.5))
    metric = plain(as_metric(blend.metric).title)
    figure.suptitle(
        f"Blend weights: held-out {metric} {blend.score:.4f}" if blend.has_score else "Blend weights"
    )
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def mistakes(
    member: MemberLike, records: Records, table: Table | None = None, *, count: int = 12
) -> "Figure":
    """The pictures that a member gets most wrong out of fold.

    For a binary target, half are the lowest-scored positives and half the highest-scored negatives. A run
    with `fuse` gets a line for each case.

    Args:
        member: Any member, or a file of out-of-fold predictions.
        records: The training records.
        table: Labels and groups, for files that lack them.
        count: How many to show.

    Returns:
        The figure.

    >>> figure = kit.plots.mistakes(run, train, count=4)
    """
    check_records(records)
    count = whole_number("count", count, 1, MOST_PICTURES)
    pool = line_up([member], table, allow_parts=True, by_case=False)
    pool = pool.on("rank") if pool.members[0].source is None and pool.table.task == "binary" else pool.on()
    place_of = {name: place for place, name in enumerate(bare_ids(records.ids))}
    places = np.array([place_of.get(name, -1) for name in bare_ids(pool.table.ids)])
    if (places < 0).all():
        raise KitError(f"These records hold no image that '{_title(pool)}' scored. Pass the training ones.")
    title = f"Worst out-of-fold predictions: {_title(pool)}"
    run = pool.members[0].model
    stored = places >= 0
    if isinstance(run, Run) and run.config.fuse:
        first = np.flatnonzero(stored & ~pool.table.frame[pool.table.case].duplicated().to_numpy())
        rows = _worst(pool, first, count)
        lines = []
        for row, case in zip(rows, shown_cases(run, records, places[rows], None), strict=True):
            captions = [f"{records.ids[own]}\n{note}\n{_caption(pool, row)}" for own, note in case.items()]
            lines.append(
                list(zip(map(decode_image, stored_images(records).read(list(case))), captions, strict=True))
            )
        return lines_of_pictures(lines, title)
    rows = _worst(pool, np.flatnonzero(stored), count)
    pictures = [decode_image(data) for data in stored_images(records).read(places[rows].tolist())]
    captions = [f"{pool.table.ids[row]}\n{_caption(pool, row)}" for row in rows]
    return picture_grid(pictures, captions, title)


def _title(pool: Pool) -> str:
    return ", ".join(filter(None, [plain(pool.members[0].name), pool.part]))


def _errors(pool: Pool) -> np.ndarray:
    """[row, column]. Numbers count by their spread, so that targets in large units do not take over."""
    spread = pool.y.std(axis=0) if task_of(pool.table).scaled else 1
    return np.abs(pool.y - pool.predictions[0]) / np.where(spread > 0, spread, 1)


def _worst(pool: Pool, candidates: np.ndarray, count: int) -> np.ndarray:
    error = _errors(pool).max(axis=1)
    order = candidates[np.argsort(-error[candidates], kind="stable")]
    if pool.table.task != "binary":
        return order[:count]
    # Rare positives all get low scores, so by error alone no false alarm would be shown.
    missed = order[pool.y[order, 0] == 1]
    alarms = order[pool.y[order, 0] == 0]
    missed = missed[: max((count + 1) // 2, count - len(alarms))]
    return np.concatenate([missed, alarms[: count - len(missed)]])


def _caption(pool: Pool, row: int) -> str:
    y = pool.y[row]
    pred = pool.predictions[0][row]
    classes = pool.table.classes
    if pool.table.task == "binary":
        return f"label {classes[int(y[0])]}\npred {pred[0]:.3f}"
    if pool.table.task == "multiclass":
        return f"label {classes[y.argmax()]}\npred {classes[pred.argmax()]} {pred.max():.2f}"
    if pool.table.task == "ordinal":
        return f"label {pool.table.frame[pool.table.target][row]}\npred {pred[0]:.2f}"
    worst = _errors(pool)[row].argmax()
    if pool.table.task == "regression":
        return f"{classes[worst]} {y[worst]:.4g}\npred {pred[worst]:.4g}"
    return f"{classes[worst]}\nlabel {y[worst]:.0f}, pred {pred[worst]:.3f}"
