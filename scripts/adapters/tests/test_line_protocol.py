import json
import subprocess

from gate_case import STAND_IN, GateCase, Json, python_command

UNRULY = python_command(STAND_IN / "unruly_adapter.py")


def asking(question: object, state: str = "fine") -> Json:
    return {"state": state, "questions": {"q": question}}


ANSWERED = asking({"type": "noul"})
REFUSED = asking({"type": "noul"}, "refuse")


class LineProtocol(GateCase):
    def run_alone(self, *requests: Json) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            UNRULY,
            shell=True,
            input="".join(json.dumps(request) + "\n" for request in requests),
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=60,
        )

    def test_stdout_holds_only_the_protocol(self) -> None:
        done = self.run_alone(REFUSED, ANSWERED)
        self.assertEqual(
            [json.loads(line) for line in done.stdout.splitlines()],
            [
                {"provenance": {"unruly": "1.0", "dtype": "float32", "device": "cpu"}},
                {"error": {"type": "request_refused", "message": "not this one"}},
                {"answers": {"q": {"type": "noul", "noul": 2 / 3}}},
            ],
        )
        for source in ("print", "a saved stream", "native code", "a child"):
            self.assertIn(f"noise from {source}", done.stderr)

    def test_choices_and_scores_state_their_decision(self) -> None:
        questions = {kind: {"type": kind, "criteria": ["a", "b"]} for kind in ("choice", "score")}
        done = self.run_alone({"state": "", "questions": questions})
        answers = json.loads(done.stdout.splitlines()[-1])["answers"]
        self.assertEqual((answers["choice"]["choice"], answers["score"]["score"]), ("b", 2 / 3))

    def test_a_crash_does_not_match_an_expected_refusal(self) -> None:
        self.record(UNRULY, [ANSWERED, REFUSED])
        self.assertIn("errors matched 1/1", self.check(UNRULY))
        self.assertIn("shapes do not match", self.check(f"CRASH_ON=refuse {UNRULY}", exits=5))

    def test_text_survives_an_ascii_locale(self) -> None:
        self.environment |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
        names = ["返品", "a\u2028b"]
        run = self.record(UNRULY, [asking({"type": "choice", "criteria": names})])
        self.assertEqual(list(run["results"][0]["answers"]["q"]["probabilities"]), names)

    def test_malformed_requests_are_refused(self) -> None:
        malformed = [
            {"state": "no questions"},
            asking("not an object"),
            asking({"type": "ranking", "criteria": ["a", "b"]}),
            asking({"type": "noul", "instructions": 7}),
            asking({"type": "noul", "criteria": {"maybe": "a"}}),
            asking({"type": "score", "criteria": {"a": "b", "c": "d"}}),
            asking({"type": "choice", "criteria": ["a"]}),
            asking({"type": "choice", "criteria": ["a", "b", "a"]}),
            asking({"type": "choice", "criteria": ["a", ""]}),
            asking({"type": "choice", "criteria": ["a", ["b"]]}),
        ]
        for result in self.record(UNRULY, [ANSWERED, *malformed])["results"][1:]:
            self.assertIn("refusal", result)
