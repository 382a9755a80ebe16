import json
import shutil

from gate_case import ADAPTERS, STAND_IN, GateCase, Json, python_command

TEAMS = {"shipping": "Lost parcels", "billing": "Payments"}
TICKET = {
    "state": {"text": "Le colis est égaré", "age": [1, 2.5]},
    "questions": {
        "team": {"type": "choice", "instructions": "Which team?", "criteria": TEAMS},
        "urgency": {"type": "score", "criteria": ["Can wait", "Today"]},
        "angry": {"type": "noul", "criteria": {"true": "Shouting"}},
    },
}


def choice(criteria: object, state: str = "text", instructions: str = "Which?") -> Json:
    question = {"type": "choice", "instructions": instructions, "criteria": criteria}
    return {"state": state, "questions": {"q": question}}


def numbered(count: int) -> Json:
    return {str(number): f"Dock {number}" for number in range(count)}


class ApusAdapter(GateCase):
    def checkpoint(self, name: str, transformers: str = "5.0", **faults: object) -> str:
        """Makes a checkpoint, with the libraries' metadata beside it, and gives its command."""
        folder = self.folder / name
        shutil.copytree(STAND_IN / "openjet_runtime", folder / "openjet_runtime")
        (folder / "weights.json").write_text(json.dumps(faults))
        versions = {"torch": "2.0", "tokenizers": "0.1", "transformers": transformers}
        for library, version in versions.items():
            installed = folder / f"{library}-{version}.dist-info"
            installed.mkdir()
            (installed / "METADATA").write_text(f"Name: {library}\nVersion: {version}\n")
        return python_command(ADAPTERS / "apus_adapter.py", folder)

    def calls(self, name: str, side: str) -> list[Json]:
        lines = (self.folder / name / "asked.jsonl").read_text().splitlines()
        return [json.loads(line)[side] for line in lines]

    def test_questions_are_mapped_as_apus_maps_them(self) -> None:
        self.record(self.checkpoint("model"), [TICKET])
        team, urgency, angry = self.calls("model", "request")
        self.assertEqual(team["state"], '{"age": [1, 2.5], "text": "Le colis est égaré"}')
        self.assertEqual(
            [(each["primitive"], each["instructions"]) for each in (team, urgency, angry)],
            [
                ("choice", "Which team?"),
                ("choice", "Choose the best candidate."),
                ("noul", "Judge whether the proposition in the shared state is true."),
            ],
        )
        self.assertEqual(
            [(each["id"], each["description"]) for each in team["criteria"] + urgency["criteria"]],
            [*TEAMS.items(), ("0", "Can wait"), ("1", "Today")],
        )
        self.assertNotIn("Shouting", json.dumps(angry))

    def test_answers_come_back_unrounded_with_yes_as_true(self) -> None:
        answers = self.record(self.checkpoint("model"), [TICKET])["results"][0]["answers"]
        team, urgency, angry = self.calls("model", "response")
        self.assertEqual(answers["team"]["probabilities"], team["probabilities"])
        self.assertEqual(answers["urgency"]["probabilities"], urgency["probabilities"])
        self.assertEqual(answers["angry"]["probabilities"]["true"], angry["yes_probability"])

    def test_each_effort_passes_only_its_own_reference(self) -> None:
        command = self.checkpoint("model")
        for effort, other in (("high", "low"), ("low", "high")):
            with self.subTest(effort):
                (self.folder / "reference.json").unlink(missing_ok=True)
                self.record(f"{command} --effort {effort}", [TICKET])
                self.assertEqual(self.calls("model", "response")[-1]["effort"], effort)
                self.check(f"{command} --effort {effort}", "--tolerance", "1e-6")
                self.check(f"{command} --effort {other}", exits=1)

    def test_diff_gates_merged_weights_at_one_millionth(self) -> None:
        for name, shift in (("adapter", 0), ("faithful", 1e-7), ("lossy", 1e-4)):
            self.record(self.checkpoint(name, logit_shift=shift), [TICKET], f"{name}.json")
        self.driftgate("diff", "adapter.json", "faithful.json", "--tolerance", "1e-6")
        self.driftgate("diff", "adapter.json", "lossy.json", "--tolerance", "1e-6", exits=1)
        self.driftgate("diff", "adapter.json", "lossy.json")

    def test_diff_shows_other_versions_and_the_loaded_dtype(self) -> None:
        self.record(self.checkpoint("new"), [TICKET], "new.json")
        old = self.checkpoint("old", transformers="4.57.1", dtype="bfloat16")
        self.record(f"{old} --dtype float32", [TICKET], "old.json")
        shown = self.driftgate("diff", "new.json", "old.json")
        self.assertIn("4.57.1", shown)
        self.assertIn("bfloat16", shown)

    def test_a_model_that_stayed_on_the_cpu_fails_a_gpu_check(self) -> None:
        self.record(self.checkpoint("model"), [TICKET])
        self.check(self.checkpoint("moved") + " --device cuda:0", "--device", "cuda")
        stayed = self.checkpoint("stayed", device="cpu")
        self.check(f"{stayed} --device cuda:0", "--device", "cuda", exits=3)

    def test_what_the_contract_forbids_is_refused(self) -> None:
        forbidden = [
            choice(numbered(17)),
            choice(["no", "descriptions"]),
            choice({"a": "Described", "b": " "}),
            choice({"a": "Named", " ": "Not named"}),
            choice(TEAMS, state=" "),
            choice(TEAMS, instructions=" "),
            choice(TEAMS, state="word " * 8193),
        ]
        run = self.record(self.checkpoint("model"), [choice(numbered(16)), *forbidden])
        self.assertEqual(["refusal" in result for result in run["results"]], [False] + [True] * 7)

    def test_another_value_error_is_a_crash(self) -> None:
        self.record(self.checkpoint("model"), [TICKET])
        broken = self.checkpoint("broken", error="cannot reshape a tensor")
        self.assertIn("cannot reshape a tensor", self.check(broken, exits=5))
