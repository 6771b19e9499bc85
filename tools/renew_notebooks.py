"""Store the demo's outputs in the four notebooks, and renew the README's picture and the stand-alone
notebook."""

import base64
import io
import json
import re
import tempfile
from pathlib import Path

from PIL import Image

from tools import notebook_files as files, standalone
from tools.run_notebooks import run_notebooks

PICTURE = files.ROOT / "docs" / "notebook.jpg"


def tidy(output: files.Json, work: Path) -> files.Json | None:
    """Without this machine's paths, its libraries' log lines and what a progress bar has overwritten."""
    output = json.loads(json.dumps(output).replace(str(work), "work"))
    if output["output_type"] == "stream":
        lines = (
            line.rpartition("\r")[2]
            for line in files.source({"source": output["text"]}).splitlines(keepends=True)
        )
        output["text"] = [
            line for line in lines if line.strip() and not re.match(r"WARNING: All log|[IWE]0000 ", line)
        ]
        return output if output["text"] else None
    if "image/png" in output["data"]:
        output["data"] = dict([_smaller(output["data"]["image/png"]), ("text/plain", ["<Figure>"])])
    return output


def _smaller(png: str) -> tuple[str, str]:
    """Photos as JPEG, and charts with a palette."""
    picture, stored = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB"), io.BytesIO()
    kind = "png" if picture.getcolors(8000) else "jpeg"
    (picture.quantize(128) if kind == "png" else picture).save(stored, kind, optimize=True, quality=80)
    return f"image/{kind}", base64.b64encode(stored.getvalue()).decode()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder).resolve()
        for path in run_notebooks(work, {"DATA": "demo", "WORK": work}):
            notebook, executed = files.read(path.stem), json.loads(path.read_text(encoding="utf-8"))
            for cell, done in zip(notebook["cells"], executed["cells"], strict=True):
                if cell["cell_type"] == "code":
                    outputs = [tidy(output, work) for output in done["outputs"]]
                    cell.update(execution_count=done["execution_count"], outputs=list(filter(None, outputs)))
                if "readme" in files.tags(cell):
                    PICTURE.write_bytes(base64.b64decode(cell["outputs"][-1]["data"]["image/jpeg"]))
            text = json.dumps(notebook, indent=1, ensure_ascii=False, sort_keys=True) + "\n"
            (files.NOTEBOOKS / path.name).write_text(text, encoding="utf-8")
    standalone.main()


if __name__ == "__main__":
    main()
