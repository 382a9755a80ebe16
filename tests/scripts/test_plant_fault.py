"""scripts/plant-fault itself. What driftgate makes of each fault is tested in tests/cli."""

import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import onnx

ROOT = Path(__file__).parents[2]
ENCODER, CAUSAL = ROOT / "packages/triage-encoder", ROOT / "packages/triage-causal"
MODELS = ROOT / "fixtures/models"


def hashes(folder):
    return {
        file.relative_to(folder).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in folder.rglob("*")
        if file.is_file()
    }


def changed_files(before, after):
    return sorted({name for name, _ in hashes(before).items() ^ hashes(after).items()})


class PlantFault(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.copy = self.folder / "copy"

    def plant(self, *words, code=0, cwd=None):
        command = [sys.executable, ROOT / "scripts/plant-fault", *words]
        done = subprocess.run(command, cwd=cwd or self.folder, capture_output=True, text=True)
        self.assertEqual(done.returncode, code, done.stderr)
        self.assertNotIn("Traceback", done.stderr)
        return done.stderr if code else done.stdout

    def test_the_list_describes_each_fault(self):
        lines = self.plant("--list").splitlines()
        self.assertGreater(len(lines), 30)
        for line in lines:
            self.assertRegex(line, r"^(onnx|gguf)  \S+ +[A-Z].*\.$")

    def test_a_package_gets_new_hashes_and_keeps_its_conformance_file(self):
        self.plant("noisy-weights", ENCODER, "copy")
        self.assertEqual(changed_files(ENCODER, self.copy), ["model.onnx.data", "noulxp.json"])
        manifest = json.loads((self.copy / "noulxp.json").read_text())
        [data] = manifest["weights"]["data"]
        self.assertEqual(data["sha256"], hashes(self.copy)[data["path"]])
        self.assertEqual(manifest["source"]["change"], "noisy-weights")

    def test_in_place_gives_the_same_files_as_a_copy(self):
        for fault, source in [("int8-weights", ENCODER), ("openjevx", ENCODER), ("f16", CAUSAL)]:
            with self.subTest(fault):
                own = shutil.copytree(source, self.folder / f"{fault}-in-place")
                self.plant(fault, ".", "--in-place", cwd=own)
                self.plant(fault, source, fault)
                self.assertEqual(changed_files(own, self.folder / fault), [])

    def test_a_hub_folder_is_copied_whole(self):
        self.plant("changed-tensor", MODELS / "embed", "copy")
        self.assertEqual(changed_files(MODELS / "embed", self.copy), ["onnx/model.onnx"])

    def test_of_several_weights_files_one_must_be_named(self):
        source = self.folder / "source"
        source.mkdir()
        for name in ("a.gguf", "b.gguf"):
            shutil.copy(MODELS / "next-token.gguf", source / name)
        self.assertIn("a.gguf, b.gguf", self.plant("q8_0", source, "copy", code=1))
        self.plant("q8_0", source, "copy", "--weights", "b.gguf")
        self.assertEqual(changed_files(source, self.copy), ["b.gguf"])

    def test_a_single_graph_takes_its_external_data_along(self):
        self.plant("nan-weight", ENCODER / "model.onnx", "copy")
        self.assertEqual(sorted(hashes(self.copy)), ["model.onnx", "model.onnx.data"])
        onnx.checker.check_model(self.copy / "model.onnx")

    def test_a_link_into_a_cache_is_not_written_through(self):
        for source in (MODELS / "next-token.gguf", MODELS / "classify/model.onnx"):
            blob, link = self.folder / "blob", self.folder / source.name
            shutil.copy(source, blob)
            link.symlink_to(blob)
            self.plant("changed-tensor", link, "--in-place")
            self.assertTrue(blob.read_bytes() == source.read_bytes() != link.read_bytes())

    def test_the_seed_chooses_the_tensor(self):
        def chosen(seed, copy):
            words = ["one-noisy-tensor", MODELS / "next-token.gguf", copy, "--seed", seed]
            return json.loads(self.plant(*words))["name"]

        self.assertTrue(chosen("1", "a") == chosen("1", "b") != chosen("2", "c"))

    def test_a_refusal_says_why_and_leaves_nothing(self):
        refusals = [
            (["q8_0", ENCODER, "copy"], "no onnx fault is named q8_0"),
            (["openjevx", MODELS / "embed", "copy"], "needs a package"),
            (["split", CAUSAL, "copy"], "cannot name shards"),
            (["no-token-types", ENCODER, "copy"], "no input named token_type_ids"),
            (["other-merges", MODELS / "embed.gguf", "copy"], "tokenizer.ggml.merges"),
            (["f16", MODELS / "embed.gguf", "copy.gguf"], "COPY is a folder"),
            (["f16", CAUSAL, "copy", "--seed", "1"], "takes no --seed"),
            (["f16", "missing", "copy"], "does not exist"),
        ]
        for words, reason in refusals:
            with self.subTest(reason):
                self.assertIn(reason, self.plant(*words, code=1))
                self.assertEqual(list(self.folder.iterdir()), [])

    def test_nothing_is_overwritten_by_default(self):
        shutil.copytree(CAUSAL, self.copy)
        self.assertIn("--in-place", self.plant("f16", "copy", code=2))
        self.assertIn("not empty", self.plant("f16", CAUSAL, "copy", code=1))
        self.assertEqual(changed_files(CAUSAL, self.copy), [])
