"""`python -m kitlib baseline` goes from a competition's folder to a submission, `demo` does the whole job on
synthetic data, and `check` tests this machine's accelerator."""

import argparse
import sys
from collections.abc import Sequence

import kitlib as kit
from kitlib.notebook.command import OPTIONS, baseline_of_folder
from kitlib.runs.selfcheck import check


def demo(work: str) -> None:
    space = kit.workspace("demo", work)
    print(space)
    space.setup()
    config = space.recipe()
    run = kit.cross_validate(config, *space.records(config), out=space.folder / "runs" / "baseline")
    space.write_submission(space.predict(run))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m kitlib")
    parser.add_argument("--version", action="version", version=f"kitlib {kit.__version__}")
    commands = parser.add_subparsers(required=True, dest="command")
    entry = commands.add_parser("baseline", help="from a competition's folder to submission.csv, in time")
    entry.add_argument("folder", help="it holds train.csv, test.csv, the sample submission and the images")
    for name, meaning in OPTIONS.items():
        entry.add_argument(f"--{name}", help=meaning, nargs="+" if name == "target" else None)
    entry.add_argument("--backbone", help="by default, a DINOv2 that suits the machine and the time")
    entry.add_argument("--hours", type=float, default=1, help="it ends within this time (default: 1)")
    entry.add_argument("--out", default="baseline", metavar="FOLDER", help="where to put everything")
    whole_job = commands.add_parser("demo", help="from synthetic pictures to submission.csv, in 5 folds")
    whole_job.add_argument("--work", default="auto", metavar="FOLDER", help="where to put everything")
    checking = commands.add_parser("check", help="test the kit on this accelerator, and print a report")
    checking.add_argument("--backbone", help="the one to time, in place of efficientnet_b0")
    given = parser.parse_args(arguments)
    try:
        if given.command == "baseline":
            layout = {name: value for name in OPTIONS if (value := getattr(given, name)) is not None}
            baseline_of_folder(given.folder, layout, given.out, given.hours, given.backbone)
        elif given.command == "demo":
            demo(given.work)
        else:
            passed, report = check(given.backbone)
            print(f"\nPaste this into your report:\n\n{report}")
            sys.exit(not passed)
    except kit.KitError as error:
        sys.exit(f"KitError: {error}")


if __name__ == "__main__":
    main()
