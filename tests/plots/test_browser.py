"""`baseline`'s report, in Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

import kitlib as kit
from tests.support import painted, rows

CHROMIUM = shutil.which("chromium")
MARKUP = "<img src=x onerror=window.ran=1><script>window.ran=1</script>"
LOOK = """<script>
onload = () => document.body.innerText = JSON.stringify({
  ran: Boolean(window.ran),
  text: document.body.innerText,
  pictures: Object.fromEntries([...document.images].map(image => [image.alt, image.naturalWidth])),
  fetched: performance.getEntriesByType("resource").length,
  overflows: document.documentElement.scrollWidth > innerWidth,
});
</script>"""


@pytest.mark.slow
@pytest.mark.program
@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")
def test_the_report_shows_its_pictures_offline_and_users_text_as_text(one_small_probe, tmp_path):
    train = painted(rows(60), tmp_path, noise=60)
    frame = train.table.frame
    table = kit.read_table(
        frame.assign(y=frame["target"].map({0: "plain", 1: MARKUP}), **{f"{MARKUP} column": 1}),
        "image_name",
        "y",
        positive=MARKUP,
    )
    kit.baseline(kit.open_records(train.files, table), None, tmp_path / "out", backbone="tiny")
    page = tmp_path / "alone.html"
    page.write_bytes((tmp_path / "out/report.html").read_bytes() + LOOK.encode())

    flags = (
        "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync dump-dom"
    )
    flags += " disable-component-update window-size=600,800" + " no-sandbox" * (os.geteuid() == 0)
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    command = [CHROMIUM, *(f"--{flag}" for flag in flags.split()), *offline, page.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", shown, re.DOTALL)[1]))

    assert not seen["ran"] and not seen["fetched"] and not seen["overflows"]
    assert f"{MARKUP} column" in seen["text"] and f"'{MARKUP}' as the positive class" in seen["text"]
    assert all(part in seen["text"] for part in ("Decisions", "The audit", "The trials", "probe_16px"))
    assert {"The score against time", "The ROC curve", "The worst mistakes"} <= seen["pictures"].keys()
    assert min(seen["pictures"].values()) > 100
