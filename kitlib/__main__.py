"""`python -m kitlib demo`: the whole job, on the built-in synthetic data."""

import argparse
import sys
from collections.abc import Sequence

import kitlib as kit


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
    command = parser.add_subparsers(required=True, metavar="demo").add_parser(
        "demo", help="from synthetic pictures to submission.csv, with 5-fold training in between"
    )
    command.add_argument("--work", default="auto", metavar="FOLDER", help="where to put everything")
    try:
        demo(parser.parse_args(arguments).work)
    except kit.KitError as error:
        sys.exit(f"KitError: {error}")


if __name__ == "__main__":
    main()
