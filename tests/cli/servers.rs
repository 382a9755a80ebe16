//! `--url`, against each dialect, each kind of fault, and a real `noulxp serve`.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use crate::mock_server::{Incoming, respond, serve};
use crate::support::*;

#[derive(Clone, Copy)]
struct Dialect {
    decimals: Option<i32>,
    noul_map: bool,
    sorted: bool,
    refusal: (&'static str, &'static str),
    health: (&'static str, &'static str),
}

const NOULXP: Dialect = Dialect {
    decimals: Some(4),
    noul_map: false,
    sorted: false,
    refusal: ("422 Refused", r#"{"error": {"type": "request_refused"}}"#),
    health: ("/healthz", r#"{"ok": true}"#),
};
const OPENJEVX: Dialect = Dialect {
    noul_map: true,
    sorted: true,
    refusal: ("400 Bad", "bad request"),
    health: ("/health", r#"{"device": "cpu"}"#),
    ..NOULXP
};
const REAX: Dialect = Dialect {
    decimals: None,
    refusal: ("422 Refused", r#"{"error": {"code": "unsupported"}}"#),
    health: ("/healthz", r#"{"status": "ready"}"#),
    ..OPENJEVX
};
const LLAMA_CPP: Dialect =
    Dialect { decimals: None, refusal: ("400 Bad", "{}"), health: ("/health", r#"{"status": "ok"}"#), ..NOULXP };
const TWO_DECIMALS: Dialect = Dialect { decimals: Some(2), refusal: ("413 Large", ""), ..NOULXP };

impl Dialect {
    fn answer(self, incoming: &Incoming) -> String {
        if incoming.path != "/v1/systemone" {
            return if incoming.path == self.health.0 {
                respond("200 OK", self.health.1)
            } else {
                respond("404 Missing", "<html>")
            };
        }
        assert_eq!(incoming.headers["content-type"], "application/json");
        let Some(mut answers) = incoming.recorded() else { return respond(self.refusal.0, self.refusal.1) };
        for answer in answers.as_object_mut().unwrap().values_mut() {
            for (p, scale) in answer["probabilities"]
                .as_object_mut()
                .unwrap()
                .values_mut()
                .filter_map(|p| Some((p, 10f64.powi(self.decimals?))))
            {
                *p = ((number(p) * scale).round() / scale).into();
            }
            if answer["type"] == "noul" {
                answer["noul"] = answer["probabilities"]["true"].clone();
                answer.as_object_mut().unwrap().retain(|key, _| self.noul_map || key != "probabilities");
            }
        }
        if self.sorted {
            answers.sort_all_objects();
        }
        respond("200 OK", json!({"model": "m", "answers": answers}))
    }

    fn url(self) -> String {
        serve(move |incoming| self.answer(incoming))
    }
}

/// A sound server, but for its sixth request.
fn faulty(fault: fn(Value) -> String) -> String {
    let count = AtomicUsize::new(0);
    serve(move |incoming| match incoming.recorded() {
        Some(answers) if count.fetch_add(1, SeqCst) == 5 => fault(answers),
        _ => NOULXP.answer(incoming),
    })
}

#[test]
fn every_dialect_passes_and_rounding_is_reported() {
    for dialect in [NOULXP, OPENJEVX, REAX, LLAMA_CPP, TWO_DECIMALS] {
        let report = gate!("check", ENCODER, "--url", dialect.url(), "--jobs", "3", "--tolerance", "1e-6").report(0);
        assert_eq!(report["runtime"]["decimals"], json!(dialect.decimals));
        assert_eq!(report["caveats"].to_string().contains("rounded_answers"), dialect.decimals.is_some());
    }
}

#[test]
fn a_faulty_server_never_passes_and_is_named() {
    type Fault = fn(Value) -> String;
    let zeros: Fault = |mut answers| {
        let all = answers
            .as_object_mut()
            .unwrap()
            .values_mut()
            .flat_map(|answer| answer["probabilities"].as_object_mut().unwrap().values_mut());
        all.for_each(|p| *p = 0.into());
        respond("200 OK", json!({"answers": answers}))
    };
    let hangs: Fault = |_| {
        thread::sleep(Duration::from_secs(60));
        String::new()
    };
    let faults: [(Fault, i32, &str); 10] = [
        (
            |answers| respond("200 OK", json!({"answers": answers, "error": "overloaded"})),
            5,
            "both an error and answers",
        ),
        (|_| respond("404 Missing", ""), 5, "/v1/systemone"),
        (hangs, 5, "timed out"),
        (|_| String::new(), 5, "dropped the connection"),
        (|_| respond("200 OK", "x".repeat(17 << 20)), 5, "sent a reply of over"),
        (|_| respond("200 OK", "<html>"), 5, "not JSON"),
        (|_| respond("500 Error", "boom"), 5, "HTTP 500"),
        (|_| respond("503 Loading\r\nRetry-After: 3600", ""), 5, "would not be ready"),
        (|_| respond("200 OK", r#"{"answers": {}}"#), 1, "missing from the reply"),
        (zeros, 1, "NaN as 0"),
    ];
    for (fault, code, words) in faults {
        gate!("check", ENCODER, "--url", faulty(fault), "--timeout", "3").exits(code).says(words);
    }
    let closed = format!("http://{}", TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap());
    gate!("check", ENCODER, "--url", closed).exits(5).says("unreachable");
}

#[test]
fn a_500_does_not_match_an_expected_refusal() {
    gate!("check", ENCODER, "--url", Dialect { refusal: ("500 Error", ""), ..NOULXP }.url()).exits(5).says("HTTP 500");
}

#[test]
fn a_busy_server_is_waited_for() {
    gate!("check", ENCODER, "--url", faulty(|_| respond("503 Loading\r\nRetry-After: 1", ""))).exits(0);
    gate!("check", ENCODER, "--url", faulty(|_| respond("429 Busy", ""))).exits(0);
}

#[test]
fn a_device_is_only_the_server_s_claim() {
    gate!("check", ENCODER, "--url", OPENJEVX.url(), "--device", "cpu").exits(0).says("claims to run on cpu");
    gate!("check", ENCODER, "--url", OPENJEVX.url(), "--device", "cuda").exits(3).says("runs on 'cpu'");
    gate!("check", ENCODER, "--url", REAX.url(), "--device", "cpu").exits(3).says("does not report");
}

#[test]
fn the_token_reaches_no_output_and_no_other_host() {
    let echo = serve(|incoming| respond("401 No", &incoming.headers["authorization"]));
    gate!("check", ENCODER, "--url", echo, "--report", "-")
        .env("DRIFTGATE_TOKEN", "s3cret")
        .exits(5)
        .says("Bearer (token)")
        .never_says("s3cret");

    let visits = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&visits);
    let other = serve(move |_| respond("200 OK", counted.fetch_add(1, SeqCst)));
    let redirect = format!("307 Moved\r\nLocation: {other}");
    let moved = gate!("check", ENCODER, "--url", serve(move |_| respond(&redirect, "")), "--token-env", "KEY")
        .env("KEY", "s3cret");
    moved.env("ALL_PROXY", &other).env("NO_PROXY", "").exits(5).says("redirects are not followed");
    assert_eq!(visits.load(SeqCst), 0);
}

#[test]
fn requests_go_out_as_recorded_with_a_model_only_if_one_is_given() {
    const STATE: &str = r#"{"b" : 1.50,"a":"\u00e9"}"#;
    let url = serve(|incoming| {
        let p = if incoming.body.contains(r#""model":"m""#) { 0.75 } else { 0.25 };
        if incoming.body.contains(STATE) {
            respond("200 OK", json!({"answers": {"q": {"noul": p}}}))
        } else {
            respond("404 Missing", "")
        }
    });
    let folder = Folder::new();
    let requests =
        folder.write("requests.jsonl", format!(r#"{{"state": {STATE}, "questions": {{"q": {{"type": "noul"}}}}}}"#));
    let run = folder.save("run.json", 0, gate!("record", "--url", url, "--requests", requests));
    gate!("check", "--url", format!("{url}/v1/systemone"), "--reference", run).exits(0);
    gate!("check", "--url", url, "--reference", run, "--model", "m").exits(1).says("flipped");
}

#[test]
fn record_keeps_a_server_s_refusals_only_on_request() {
    let (folder, url) = (Folder::new(), NOULXP.url());
    let cases = |name, flags| {
        read_json(folder.save(name, 0, gate!("record", ENCODER, "--url", url).args(flags)))["results"]
            .as_array()
            .unwrap()
            .len()
    };
    assert_eq!([cases("without", &[]), cases("with", &["--allow-refusals"])], [49, 51]);
}

#[test]
fn invariance_catches_a_server_that_changes_under_load() {
    let active = AtomicUsize::new(0);
    let url = serve(move |incoming| {
        let others = active.fetch_add(1, SeqCst);
        thread::sleep(Duration::from_millis(20));
        active.fetch_sub(1, SeqCst);
        let request: Value = serde_json::from_str(&incoming.body).unwrap_or_default();
        let answers = request["questions"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(id, _)| (id.clone(), json!({"noul": if others > 0 { 0.7001 } else { 0.6001 }})));
        respond("200 OK", json!({"answers": answers.collect::<Value>()}))
    });
    let folder = Folder::new();
    let requests = folder.write("requests.jsonl", "{\"questions\": {\"q\": {\"type\": \"noul\"}}}\n".repeat(16));
    let run = folder.save("run.json", 0, gate!("record", "--url", url, "--requests", requests));
    let effects = gate!("check", "--url", url, "--reference", run, "--invariance").report(1)["invariance"].clone();
    assert_eq!([0, 1, 2, 3].map(|effect| effects[effect]["passed"] == true), [true, true, true, false]);
}

struct RealServer(Child, String);

impl RealServer {
    fn start(flags: &[&str]) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let mut serve = tool("noulxp");
        serve
            .args(["serve", ENCODER, "--device", "cpu", "--threads", "1", "--port", &address.port().to_string()])
            .args(flags);
        let server =
            Self(serve.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap(), format!("http://{address}"));
        let mut tries = (0..1200).inspect(|_| thread::sleep(Duration::from_millis(50)));
        assert!(tries.any(|_| TcpStream::connect(address).is_ok()));
        server
    }
}

impl Drop for RealServer {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn a_real_noulxp_server_passes_until_it_serves_another_calibration() {
    let guarded = RealServer::start(&["--token", "s3cret"]);
    gate!("check", ENCODER, "--url", guarded.1).exits(5).says("DRIFTGATE_TOKEN");
    gate!("check", ENCODER, "--url", guarded.1, "--invariance")
        .env("DRIFTGATE_TOKEN", "s3cret")
        .exits(0)
        .says("under concurrent load");
    let folder = Folder::copy_of(ENCODER);
    let hotter = folder.edit("calibration.json", |calibration| calibration["temperature"]["noul"] = 3.into());
    let recalibrated = RealServer::start(&["--calibration", hotter.to_str().unwrap()]);
    gate!("explain", ENCODER, "--url", recalibrated.1).exits(1).says("calibration: temperature.noul");
}

#[test]
fn renew_leaves_out_a_server_s_new_refusals_as_record_does() {
    let refuses = std::sync::Arc::new(AtomicUsize::new(0));
    let version = refuses.clone();
    let url = serve(move |incoming| match version.load(SeqCst) > 0 && incoming.body.contains("second") {
        true => respond("400 Bad Request", "no"),
        false => respond("200 OK", json!({"answers": {"q": {"noul": 0.7}}})),
    });
    let folder = Folder::new();
    let line = |state| json!({"state": state, "questions": {"q": {"type": "noul"}}}).to_string();
    let requests = folder.write("requests.jsonl", ["first", "second"].map(line).join("\n"));
    let run = folder.save("run.json", 0, gate!("record", "--url", url, "--requests", requests));
    let (old, cases) = (read(&run), || read_json(&run)["results"].as_array().unwrap().len());
    refuses.store(1, SeqCst);
    gate!("renew", ENCODER, "--reference", run, "--url", url, "--accept").exits(0).says("1 request, left out");
    assert_eq!(cases(), 1);
    folder.write("run.json", old);
    gate!("renew", ENCODER, "--reference", run, "--url", url, "--accept", "--allow-refusals").exits(0);
    assert_eq!(cases(), 2);
}
