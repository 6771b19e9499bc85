"""`python -m kitlib baseline` goes from a competition's folder to a submission, `demo` does the whole job on
synthetic data, and `check` tests this machine's accelerator."""

import argparse
import sys
from collections.abc import Sequence

import kitlib as kit
from kitlib.notebook import command, predicting
from kitlib.runs.selfcheck import check


def demo(work: str) -> None:
    space = kit.workspace("demo", work)
    print(space)
    space.setup()
    config = space.recipe()
    run = kit.cross_validate(config, *space.records(config), out=space.folder / "runs" / "baseline")
    space.write_submission(run)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m kitlib")
    parser.add_argument("--version", action="version", version=f"kitlib {kit.__version__}")
    commands = parser.add_subparsers(required=True, dest="command")
    command.add_arguments(commands.add_parser("baseline", help="from a competition's folder to an entry"))
    predicting.add_arguments(commands.add_parser("predict", help="from a saved member to submission.csv"))
    whole_job = commands.add_parser("demo", help="from synthetic pictures to submission.csv, in 5 folds")
    whole_job.add_argument("--work", default="auto", metavar="FOLDER", help="where to put everything")
    checking = commands.add_parser("check", help="test the kit on this accelerator, and print a report")
    checking.add_argument("--backbone", help="the one to time, in place of efficientnet_b0")
    given = parser.parse_args(arguments)
    try:
        if given.command == "baseline":
            command.baseline_of_folder(given, sys.argv[1:] if arguments is None else arguments)
        elif given.command == "predict":
            predicting.predict_folder(given)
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
