"""The command line of a tool that generates a committed file."""

import argparse
import sys
from pathlib import Path


def renew(path: Path, text: str, tool: str) -> None:
    parser = argparse.ArgumentParser(prog=f"python -m tools.{tool}", description=f"Renew {path.name}.")
    parser.add_argument("--check", action="store_true", help="change nothing, and fail if it is not current")
    content = text.encode()
    if not parser.parse_args().check:
        path.write_bytes(content)
        print(f"Wrote {path} ({len(content):,} bytes)")
    elif not path.is_file() or path.read_bytes() != content:
        sys.exit(f"{path.name} is not current. Run: python -m tools.{tool}")
