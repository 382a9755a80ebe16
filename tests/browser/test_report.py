"""The HTML report in a real browser."""

import json
import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from playwright.sync_api import sync_playwright

ROOT = Path(__file__).resolve().parents[2]
RUNS = ROOT / "references/smollm2"
HOSTILE = "</script><img src=x onerror=alert(1)> | & <b>"


class Report(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        chromium = cls.enterClassContext(sync_playwright()).chromium
        cls.browser = chromium.launch(executable_path=shutil.which("chromium"))
        cls.addClassCleanup(cls.browser.close)
        runs = [RUNS / f"cpu-{kind}.json" for kind in ("f32", "f16", "bf16", "q8_0")]
        cls.drift = cls.write("drift", "diff", RUNS / "float32.json", *runs, "--threshold", "0.5")

    @classmethod
    def write(cls, name, *words, exits=1):
        page = cls.folder / f"{name}.html"
        command = [os.environ["DRIFTGATE"], *words, "--html", page]
        assert subprocess.run(command, capture_output=True, check=False).returncode == exits
        return page

    def open(self, path, **options):
        page = self.browser.new_page(**options)
        self.addCleanup(page.close)
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(path.as_uri())
        self.assertEqual(fetched, [path.as_uri()])
        return page

    def test_the_verdict_is_first_and_every_chart_is_drawn(self):
        page = self.open(self.drift)
        self.assertTrue(page.inner_text("body").startswith("✕ FAIL"))
        self.assertEqual(page.locator(".hosts tbody tr").count(), 4)
        self.assertEqual(page.locator("svg.scatter").count(), 4)
        for marks in page.locator("path.dots").all():
            self.assertGreater(marks.evaluate("path => path.getBBox().width"), 100)
        self.assertEqual(page.locator("svg.scatter .threshold").count(), 4)
        self.assertEqual(page.locator(".spread svg").count(), 4)
        self.assertEqual(page.locator(".heat td[title]").count(), 4 * 52)
        self.assertGreater(page.locator(".question .options .decided").count(), 20)

    def test_a_failure_is_never_shown_by_colour_alone(self):
        cells = self.open(self.drift).locator(".heat td.over, .heat td.flip").all_inner_texts()
        self.assertTrue(cells and all(cells))

    def test_it_is_dark_on_a_dark_screen_and_light_on_paper(self):
        page = self.open(self.drift, color_scheme="dark")
        background = "getComputedStyle(document.body).backgroundColor"
        self.assertEqual(page.evaluate(background), "rgb(18, 22, 28)")
        page.emulate_media(media="print")
        self.assertEqual(page.evaluate(background), "rgb(255, 255, 255)")

    def test_it_fits_a_phone(self):
        page = self.open(self.drift, viewport={"width": 390, "height": 800})
        self.assertEqual(page.evaluate("document.documentElement.scrollWidth"), 390)

    def test_a_fleet_fits_the_first_screen_and_each_cell_opens_its_detail(self):
        config, runs = self.folder / "fleet.toml", self.folder / "runs"
        model = ROOT / "packages/triage-encoder"
        config.write_text("".join(f'[gate.{name}]\nmodel = "{model}"\n' for name in "abc"))
        check = [os.environ["DRIFTGATE"], "check", "--config", config, "--report", runs]
        subprocess.run([*check, "--label", "web-1"], capture_output=True, check=True)
        hosts = [f"web-{number}" for number in range(1, 12)] + [HOSTILE]
        for file in list(runs.iterdir()):
            run = json.loads(file.read_text())
            for number, host in enumerate(hosts[1:]):
                broken = {"results": []} if (host, run["gate"]) == (HOSTILE, "b") else {}
                copy = file.with_stem(f"{file.stem}-{number}")
                copy.write_text(json.dumps(run | {"label": host} | broken))
        report = self.write("fleet", "diff", "--config", config, runs, exits=4)
        page = self.open(report, viewport={"width": 1280, "height": 720})
        self.assertRegex(page.inner_text("body"), r"^✕ FAIL\s+3 gates on 12 hosts.*\s+Checked on")
        self.assertLess(page.evaluate("document.querySelector('.overview').offsetHeight"), 690)
        self.assertIn(f"b on {HOSTILE}", page.inner_text(".troubles"))
        self.assertEqual(page.locator("img, script").count(), 0)
        targets = [it.get_attribute("href") for it in page.locator(".results a").all()]
        self.assertEqual(page.locator(", ".join(targets)).count(), 36)
        page.click(".results .fail a")
        self.assertIn(f"FAIL b on {HOSTILE}", page.inner_text("details[open] summary"))

    def test_users_text_stays_text(self):
        question = {"type": "choice", "instructions": HOSTILE, "criteria": [HOSTILE, "other"]}
        expected = {"type": "choice", "probabilities": {HOSTILE: 0, "other": 1}}
        request = {"state": HOSTILE, "questions": {HOSTILE: question}}
        reference = self.folder / "hostile.jsonl"
        reference.write_text(
            json.dumps({"id": HOSTILE, "request": request, "expected": {HOSTILE: expected}})
        )
        words = [
            "check",
            ROOT / "packages/triage-encoder",
            "--reference",
            reference,
            "--label",
            HOSTILE,
        ]
        page = self.open(self.write("hostile", *words))
        self.assertEqual(page.locator("img, script").count(), 0)
        self.assertEqual(page.inner_text("blockquote"), HOSTILE)
