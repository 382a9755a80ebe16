import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SCRIPTS = Path(__file__).parents[2] / "scripts"
HEALTHY = {
    "main.rs": "mod run; mod verdict; fn main() { verdict::judge() }",
    "run/mod.rs": "mod facts;\nmod read;\npub use facts::Run;\npub use read::load;",
    "run/facts.rs": "pub struct Run;",
    "run/read.rs": "use super::Run;\npub fn load() -> Run { Run }",
    "verdict.rs": "use crate::{run::{Run}};\npub fn judge(run: Run) {}",
}
LIBRARY = {
    "lib.rs": "mod run;\nmod verdict;\npub use verdict::judge;",
    "main.rs": "fn main() { driftgate::judge() }",
}


def complaint(planted):
    with tempfile.TemporaryDirectory() as folder:
        for name, code in (HEALTHY | planted).items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(code)
        command = [sys.executable, "-m", "devtools.import_cycles", folder]
        done = subprocess.run(command, cwd=SCRIPTS, capture_output=True, text=True)
    return done.stderr if done.returncode else None


class ImportCycles(unittest.TestCase):
    def test_a_name_reached_through_the_folder_is_not_a_cycle(self):
        self.assertIsNone(complaint({}))

    def test_two_files_of_a_folder(self):
        facts = "use super::load;\npub struct Run;\nfn again() { load(); }"
        self.assertRegex(complaint({"run/facts.rs": facts}), "run::facts → run::read")

    def test_two_folders_though_no_two_files_are_in_a_cycle(self):
        read = "pub fn load() { crate::verdict::judge() }"
        self.assertRegex(complaint({"run/read.rs": read}), "run → verdict")

    def test_a_library_beside_its_binary_is_not_a_cycle(self):
        self.assertIsNone(complaint(LIBRARY))

    def test_a_name_reached_through_the_root_of_a_library(self):
        read = "pub fn load() { crate::judge() }"
        cycle = complaint(LIBRARY | {"run/read.rs": read})
        self.assertRegex(cycle, "run → verdict")
