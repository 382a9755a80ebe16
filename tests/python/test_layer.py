"""`import driftgate`, on the real binary."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_wine
from sklearn.linear_model import RidgeClassifier

import driftgate
from driftgate._function import receive

ROOT = Path(__file__).resolve().parents[2]
ENCODER, MODELS = ROOT / "packages/triage-encoder", ROOT / "fixtures/models"
pytest_plugins = ["pytester"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))


def test_a_result_is_true_only_for_a_pass():
    passed = driftgate.check(ENCODER, precision="exact", invariance=False, report="run.json")
    assert passed and passed.report["runtime"]["precision"] == "exact"
    failed = driftgate.check(ENCODER, set={"temperature.choice": 3}, threshold=[0.3, 0.5])
    assert (bool(failed), failed.exit_code) == (False, 1)
    assert "threshold 0.3, threshold 0.5" in str(failed)
    assert driftgate.diff(ENCODER, "run.json").report["hosts"][0]["passed"]
    assert driftgate.diff(ENCODER, "run.json", device="cuda").exit_code == 3


def test_a_mistake_fails_with_its_cause():
    assert "--devise" in repr(driftgate.check(ENCODER, devise="cuda"))
    assert "No such file" in repr(driftgate.check("--help"))
    assert not driftgate.check()


def test_false_is_passed_on_where_the_flag_takes_it():
    words = {"reference": MODELS / "embed.jsonl.gz"}
    assert driftgate.check(MODELS / "embed", normalize=True, **words)
    assert driftgate.check(MODELS / "embed", normalize=False, **words).exit_code == 1


def test_several_models_have_a_report_each_and_an_older_one_is_not_among_them():
    Path("runs").mkdir()
    Path("runs/older.json").write_text('{"passed": true}')
    result = driftgate.check(ROOT / "packages", report="runs", tag="lang:de")
    assert [it["package"]["path"] for it in result.reports] == ["triage-causal", "triage-encoder"]
    with pytest.raises(ValueError, match="2 reports"):
        _ = result.report


def test_a_gate_still_writes_its_own_report():
    Path("driftgate.toml").write_text(f'[gate.a]\nmodel = "{ENCODER}"\nreport = "own.json"\n')
    assert driftgate.check(gate="a")
    assert json.loads(Path("own.json").read_text())["passed"]


def test_a_scikit_learn_function_is_gated_from_a_table():
    wine = load_wine()
    np.savetxt("rows.csv", wine.data, delimiter=",")
    model = RidgeClassifier().fit(wine.data, wine.target)

    def scores(inputs):
        return model.decision_function(inputs["input"])

    assert driftgate.record(scores, task="tensors", requests="rows.csv", output="ref.json")
    assert driftgate.check(scores, reference="ref.json", invariance=True).report["cases"] == 178
    assert driftgate.check(scores, reference="ref.json")
    model.coef_[1, 3] *= 1.05
    assert driftgate.check(scores, reference="ref.json").exit_code == 1
    assert driftgate.check(scores, reference="ref.json", device="cuda").exit_code == 3


def embed(request):
    if not request["text"].strip():
        raise driftgate.Refusal("it is empty")
    return {"embedding": np.array([len(request["text"]), request["text"].count("e"), 1.0])}


def test_a_text_function_may_refuse_and_its_exception_reaches_the_caller():
    assert driftgate.record(embed, task="embed", output="ref.json")
    assert driftgate.check(embed, reference="ref.json").report["errors"]["expected"] > 0
    with pytest.raises(ZeroDivisionError):
        driftgate.record(lambda _: 1 / 0, task="embed", output="other.json")
    assert not Path("other.json").exists()
    assert driftgate.check(lambda _: [0.5], reference="ref.json").exit_code == 5


def test_a_function_gets_the_pixels_of_an_image(capfd):
    def brightness(request):
        return {"embedding": request["image"].mean(axis=(0, 1))}

    graph = ROOT / "fixtures/vision/embed"
    assert driftgate.record(graph, command=brightness, output="ref.json")
    printed = capfd.readouterr().out
    assert "RECORDED" in printed
    assert "llama-server" not in printed
    assert driftgate.check(brightness, reference="ref.json")
    assert driftgate.check(graph, reference="ref.json").exit_code == 1


def test_a_failure_reads_well_under_assert(pytester):
    call = f"driftgate.check({str(ENCODER)!r}, set={{'temperature.choice': 3}})"
    pytester.makepyfile(f"import driftgate\ndef test_gate():\n    assert {call}")
    lines = ["E *assert <FAIL triage-encoder: the answers differ (exit 1). * drifted by up to *>"]
    pytester.runpytest().stdout.fnmatch_lines([*lines, "*next *driftgate explain*"])


def test_the_module_is_the_command():
    done = subprocess.run([sys.executable, "-m", "driftgate", "check", "missing"], check=False)
    assert done.returncode == 4


def test_a_relay_that_is_stopped_with_a_reply_unread_ends_the_requests():
    ours, relay = socket.socketpair()
    with ours, ours.makefile("rb") as requests:
        ours.sendall(b"{}\n")
        relay.close()
        assert receive(requests) == b""
