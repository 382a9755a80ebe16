//! `driftgate.toml`, `init` and `renew`.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use crate::small_models::*;
use crate::support::*;

const GATES: &str = r#"
[gate.triage]
model = "triage"
tolerance = 0.005
threshold = { refund = 0.9 }

[gate.triage.host.strict]
tolerance = 0.001

[gate.search]
model = "embed"
reference = "embed.jsonl.gz"

[host.strict]
precision = "exact"
tolerance = 0.002

[host.gpu]
device = "cuda"
"#;

fn team(text: &str) -> Folder {
    let folder = Folder::new();
    for (name, target) in
        [("triage", ENCODER.into()), ("embed", model("embed")), ("embed.jsonl.gz", reference("embed"))]
    {
        symlink(target, folder.join(name)).unwrap();
    }
    folder.write("driftgate.toml", text);
    folder
}

#[test]
fn the_command_line_outranks_a_gates_host_then_the_host_then_the_gate() {
    let folder = team(GATES);
    let tolerance = |words: &str| folder.run(words).report(0)["tolerance"]["max_abs_dp"].take();
    assert_eq!(tolerance("check --gate triage"), 0.005);
    assert_eq!(tolerance("check --gate triage --host strict"), 0.001);
    assert_eq!(tolerance("check --gate search --host strict"), 0.002);
    assert_eq!(tolerance("check --gate triage --host strict --tolerance 0.004"), 0.004);
    assert_eq!(tolerance("check triage"), 0.01, "a named model uses no file");
    folder.run("check --host gpu").exits(3).says("0 of 2");

    let elsewhere =
        gate!("check", "--config", folder.join("driftgate.toml"), "--report", folder.join("runs"), "--host", "strict");
    elsewhere.arg("--verbose").exits(0).says("PASS  triage").says("PASS  search").says("threshold refund=0.9");
    let run = read_json(folder.join("runs/search.json"));
    assert_eq!([&run["gate"], &run["host_class"], &run["runtime"]["precision"]], ["search", "strict", "exact"]);
    for saved in ways_to_save(GATES) {
        folder.write("driftgate.toml", saved);
        folder.run("check --gate search --tag case").exits(0);
    }
}

#[test]
fn a_mistake_in_the_file_is_named_and_leaves_no_pass() {
    let folder = team(GATES);
    folder.run("check --host a40").exits(2).says("has no [host.a40]").says("strict, gpu");
    folder.run("check --gate triag").exits(2).says("triage, search");
    folder.run("explain").exits(2).says("choose with --gate");
    folder.run("check triage --host gpu").exits(2).says("none is in use");
    Folder::new().run("check").exits(2).says("driftgate init MODEL");
    assert!(!folder.run("check --tolerance 1%").exits(2).says("0.01 for 1%").stderr.contains("driftgate.toml"));
    folder.run("check triage").exits(0).says("driftgate.toml is not used");
    folder.run("check --report runs --junit all.xml").exits(0);

    let with = |from: &str, to: &str| {
        folder.write("driftgate.toml", GATES.replace(from, to));
        folder.run("check --report runs --junit all.xml")
    };
    with("device", "devcie").exits(4).says("[host.gpu]: unknown key \"devcie\"").says("did you mean \"device\"");
    assert_eq!(read_json(folder.join("runs/triage.json"))["passed"], false);
    assert!(read(folder.join("all.xml")).contains("devcie"));
    with("threshold =", "tie_margin =").exits(4).says("did you mean \"tie-margin\"");
    with("[host.gpu]", "[hosts.gpu]").exits(4).says("line 18").says("hosts");
    with("0.005", "5").exits(2).says("gate triage").says("from 0 to 1");
    with("0.005", "[0.1, 0.2]").exits(4).says("takes one value");
    with("gate.search", "gate.\"../search\"").exits(4).says("invalid gate name");
    with("model = \"embed\"\n", "").exits(2).says("gate search");
}

#[test]
fn several_host_classes_get_one_report_and_each_keeps_its_own_requirements() {
    let folder = team(GATES);
    folder.run("check --label a --report runs/a").exits(0);
    folder.run("check --label b --host strict --report runs/b").exits(0);
    let rows = |hosts: &str, code: i32| -> Value {
        folder.write("hosts.txt", hosts);
        let report =
            folder.run("diff --config driftgate.toml runs --expect-hosts hosts.txt --html drift.html").report(code);
        let row = |it: &Value| json!([it["gate"], it["label"], it["tolerance"]["max_abs_dp"], it["exit_code"]]);
        report["hosts"].as_array().unwrap().iter().map(row).collect()
    };
    let passing = json!([
        ["triage", "a", 0.005, 0],
        ["triage", "b", 0.001, 0],
        ["search", "a", 0.01, 0],
        ["search", "b", 0.002, 0]
    ]);
    assert_eq!(rows("a\nb = strict\n", 0), passing);
    assert!(read(folder.join("drift.html")).contains("b: tolerance 0.001"));
    assert_eq!(rows("a = gpu\nb\n", 3)[0][3], 3, "a GPU host that was checked as none");
    fs::remove_file(folder.join("runs/b/search.json")).unwrap();
    assert_eq!(rows("a\nb = strict\n", 5)[3], json!(["search", "b", 0.002, 5]));

    let diff = || folder.run("diff --config driftgate.toml runs");
    folder.run("check --gate search --label b --host strict --precision fast --report runs/b").exits(0);
    diff().exits(3).says("--precision exact was requested");
    fs::remove_dir_all(folder.join("runs/b")).unwrap();
    fs::remove_file(folder.join("runs/a/search.json")).unwrap();
    diff().exits(5).says("no run of this gate");
    diff().args(&["--gate", "triage"]).exits(0);
    folder.run("check triage --report runs/plain.json").exits(0);
    diff().args(&["--gate", "triage"]).exits(4).says("gate or host class is not in the config file");
}

#[test]
fn init_writes_a_gate_that_passes_and_loses_nothing() {
    let folder = team("");
    fs::remove_file(folder.join("driftgate.toml")).unwrap();
    folder.write("texts.csv", "n,Text\n1,The parcel is late\n2,Thank you\n3,Where is my refund?\n");
    folder.run("init embed --requests texts.csv").exits(4).says("--field");
    assert!(!folder.join("driftgate.toml").exists() && !folder.join("references").exists());
    folder
        .run("init embed --requests texts.csv --field text --tolerance 0.005 --precision exact")
        .exits(0)
        .says("driftgate check");
    assert_eq!(read_json(folder.join("references/embed.json"))["runtime"]["precision"], "float32");
    let first = read(folder.join("driftgate.toml"));
    assert!(
        first.contains("[gate.embed]\nmodel = \"embed\"\nreference = \"references/embed.json\"\n")
            && first.contains("tolerance = 0.005\n")
    );

    folder.run("init embed").exits(2).says("already has a gate named embed");
    folder.run("init triage --threshold refund=0.9 --no-hashes").exits(0);
    assert!(read(folder.join("driftgate.toml")).starts_with(&first));
    folder.run("record").exits(2).says("--force");
    folder.run("record --gate embed --force").exits(0).says("3 cases");
    fs::remove_file(folder.join("texts.csv")).unwrap();
    folder.run("check").exits(0).says("2 of 2").says("cases 3/3");
}

#[test]
fn renew_shows_what_changed_and_replaces_the_reference_only_on_request() {
    let (folder, new) = (
        team("[gate.search]\nmodel = \"new\"\nreference = \"old.json\"\ndevice = \"cuda\"\n"),
        changed_folder("changed-tensor", "embed"),
    );
    symlink(&*new, folder.join("new")).unwrap();
    folder.run("record embed -o old.json --keep 20").exits(0);
    let old = read(folder.join("old.json"));
    folder
        .run("renew")
        .exits(1)
        .says("CHANGED  search")
        .says("Nearest neighbours that changed")
        .says("driftgate renew --gate search --accept");
    let broken = changed_folder("nan", "embed");
    gate!("renew", broken, "--reference", folder.join("old.json"), "--accept")
        .exits(1)
        .says("no reference was replaced");
    folder.run("renew new --reference embed.jsonl.gz --accept").exits(2).says("recorded differently");
    assert_eq!(read(folder.join("old.json")), old);

    folder.run("renew --accept").exits(0).says("RENEWED");
    folder.run("check --device cpu -v").exits(0).says("cases 20/20").says("not the flip rate of your traffic");
    folder.run("explain embed --reference old.json").exits(1).says("1 tensor changed");
}

#[test]
fn a_renewed_reference_stays_redacted() {
    let folder = team("");
    folder.write("texts.txt", "A private matter\nAnother one\n");
    folder.run("record embed -o old.json --requests texts.txt --redact").exits(0);
    folder.run("renew embed --reference old.json --requests texts.txt --accept").exits(0);
    assert!(!read(folder.join("old.json")).contains("private"));
}

#[test]
fn a_check_that_cannot_start_leaves_no_pass_of_a_gate() {
    let folder = team(GATES);
    folder.write("private.toml", GATES.replace("tolerance = 0.005", "redact = true"));
    folder.run("check --report runs").exits(0);
    let pass = read(folder.join("runs/search.json"));
    for flags in ["--config private.toml", "--config none.toml", "--html a.html --junit a.html", "--bogus"] {
        folder.write("runs/search.json", &pass);
        let _ = folder.run(&format!("check --report runs {flags}")).0.output().unwrap();
        assert_eq!(read_json(folder.join("runs/search.json"))["passed"], false, "{flags}");
    }
    folder.write("runs/search.json", &pass);
    folder.run("check --report runs --gate triage --bogus").exits(2);
    assert_eq!(read(folder.join("runs/search.json")), pass);
}

#[test]
fn no_command_replaces_the_config_file_or_writes_a_shared_reference_twice() {
    let shared = "[gate.a]\nmodel = \"triage\"\nreference = \"a.json\"\n[gate.b]\nmodel = \"triage\"\nreference = \"./a.json\"\n";
    let folder = team(shared);
    folder.run("record --gate a").exits(0);
    for command in
        ["check --report", "renew --markdown", "record --force -o", "diff a.json --config driftgate.toml --html"]
    {
        folder.run(&format!("{command} driftgate.toml --gate a")).exits(2).says("is the config file");
    }
    assert_eq!(read(folder.join("driftgate.toml")), shared);
    for command in ["record --force", "renew --accept"] {
        folder.run(command).exits(2).says("a and b would both write");
    }
    folder.write("driftgate.toml", format!("{shared}expect-sha256 = \"{}\"", "0".repeat(64)));
    folder.run("renew --gate b --accept").exits(4);
}

#[test]
fn diff_applies_or_rejects_every_gate_setting() {
    let folder = team(GATES);
    folder.run("check --label a --report runs").exits(0);
    let with = |key: &str| {
        folder.write("other.toml", GATES.replace("[gate.search]", &format!("[gate.search]\n{key}")));
        folder.run("diff --config other.toml runs")
    };
    with("expect-hosts = \"hosts.txt\"").exits(2).says("differ in expect-hosts");
    with("invariance = true").exits(3).says("did not measure it");
    with("tag = [\"case\"]").exits(2).says("runs only some");
    with("against-float32 = true").exits(2).says("not have a single reference file");
    let strict = ["--tolerance", "0", "--html", "drift.html"];
    for (key, is_shown) in [("", true), ("redact = true", false)] {
        with(key).args(&strict).exits(1).says("driftgate explain --gate triage");
        assert_eq!(read(folder.join("drift.html")).contains("charged twice"), is_shown);
    }
    folder.write("hosts.txt", "a = strict\na\n");
    with("").args(&["--expect-hosts", "hosts.txt"]).exits(4).says("lists a twice");
}

#[test]
fn a_gates_next_steps_turn_the_gate_itself_green() {
    let folder = team("[gate.a]\nmodel = \"new\"\nreference = \"a.json\"\n");
    let new = changed_folder("changed-tensor", "embed");
    symlink(&*new, folder.join("new")).unwrap();
    folder.run("record embed -o a.json --keep 5").exits(0);
    let mut command = "check".to_owned();
    for expected in ["explain", "renew", "renew"] {
        let printed = folder.run(&command).exits(1);
        command = printed.stdout.rsplit_once("driftgate ").unwrap().1.trim().to_owned();
        assert!(command.starts_with(expected), "{command}");
    }
    folder.run(&command).exits(0);
    folder.run("check").exits(0);

    let f16_kv_cache = format!("[gate.a]\nmodel = {CAUSAL:?}\ntolerance = 1e-4\nset = {{ kv_cache = \"f16\" }}\n");
    folder.write("driftgate.toml", f16_kv_cache);
    folder.run("explain").exits(1).says("add to driftgate.toml: ");
}

#[test]
fn a_higher_layer_replaces_a_list_or_a_switch_and_adds_to_settings() {
    let gate = "[gate.a]\nmodel = \"triage\"\nthreshold = [0.9]\nno-hashes = true\nset = { batch = \"row\" }\n";
    let classes = "[host.b]\nthreshold = []\nno-hashes = false\nset = [\"shapes=fixed\"]\n[host.c]\nthreads = 0\n";
    let folder = team(&format!("{gate}{classes}"));
    let run = folder.run("check --host b --set optimization=basic").report(0);
    assert_eq!([&run["tolerance"]["thresholds"], &run["caveats"]], [&json!([]); 2]);
    let settings = ["batch", "shapes", "optimization"].map(|key| &run["runtime"]["settings"][key]);
    assert_eq!(settings, ["row", "fixed", "basic"]);
    let run = folder.run("check --threshold 0.8").report(0);
    assert_eq!([&run["tolerance"]["thresholds"], &run["caveats"][0]["kind"]], [&json!([0.8]), &json!("no_hashes")]);
    folder.run("check --host c").exits(2).says("gate a").says("from 1 to 512");
    folder.run("check --command true").exits(2).says("--set cannot be used with --url or --command");
}

#[test]
fn init_keeps_the_comments_and_the_tables_of_a_file() {
    let (start, end) =
        ("# Ours.\n[gate.a] # The first.\nmodel = \"triage\"\n", "\n# Strict hosts.\n[host.b]\nthreads = 1\n");
    let folder = team(&format!("{start}{end}"));
    folder.run("init embed --keep 3 --set batch=row --label 007").exits(0);
    let added = "\n[gate.embed]\nmodel = \"embed\"\nreference = \"references/embed.json\"\nset = [\"batch=row\"]\n";
    assert_eq!(read(folder.join("driftgate.toml")), format!("{start}{added}label = \"007\"\nkeep = 3\n{end}"));
}

#[test]
fn gates_that_an_earlier_release_accepted_still_run() {
    let gate = |name, report| format!("[gate.{name}]\nmodel = \"triage\"\nreport = \"{report}\"\nwait = 30\n");
    let folder = team(&(gate("a", "out") + &gate("b", "out/") + "[host.cpu]\nthreads = 1\n"));
    folder.run("check --host cpu").exits(0).says("warning: --wait needs --url").says("2 of 2 gates passed");
    folder.run("check").exits(2).says("--wait needs --url");
}

#[test]
fn a_server_s_flag_without_a_server_is_refused_beside_any_other_key() {
    let folder = team(GATES);
    folder.run("check --gate search --host strict --model v2").exits(2).says("--model needs --url");
    folder.run("check triage --api vllm --threads 1").exits(2).says("--api needs --url");
    folder.run("check triage --command false --model v2").exits(2).says("--model has no effect on a command");
    let server = "check --reference embed.jsonl.gz --url http://127.0.0.1:9";
    folder.run(&format!("{server} --pooling cls")).exits(2).says("--pooling has no effect on a server");

    folder.write(
        "driftgate.toml",
        "[gate.a]\nmodel = 'triage'\njobs = 4\n[host.local]\nthreads = 1\n[host.web]\nurl = 'http://127.0.0.1:9'",
    );
    folder.run("check --host local").exits(0);
    folder.run("check").exits(2).says("--jobs needs --url");
    folder.write("driftgate.toml", "[gate.a]\nmodel = 'triage'\noutput = 'a.json'");
    folder.run("check").exits(0).says("--output has no effect as a key");
}

#[test]
fn a_misspelt_host_class_is_named() {
    let folder = team(&GATES.replace("triage.host.strict", "triage.host.Strict"));
    folder.run("check --host strict").exits(4).says("strict and Strict differ only in case");
    folder.write("driftgate.toml", GATES.replace("triage.host.strict", "triage.host.strcit"));
    folder.run("check --host strict").exits(0).says("there is no [host.strcit], and --host strict does not apply");
    folder.write("driftgate.toml", format!("{GATES}[host.cpu]\n[gate.search.host.cpu]\nthreads = 1"));
    folder.run("check --host cpu").exits(0).never_says("warning");
}

#[test]
fn diff_fails_a_host_that_overrode_a_key_of_its_gate() {
    let gate = "[gate.a]\nmodel = 'triage'\nreference = 'reference.json'\nset = { optimization = 'basic' }\n";
    let folder = team(gate);
    folder.run("record").exits(0);
    symlink(ENCODER, folder.join("the-same")).unwrap();
    let other = Folder::copy_of(ENCODER);
    other.edit("noulxp.json", |manifest| manifest["name"] = "other".into());
    symlink(&*other, folder.join("other")).unwrap();
    let diff = |config: &str, flags: &str, is_older: bool| {
        folder.write("driftgate.toml", gate);
        folder.run(&format!("check --config driftgate.toml --label web --report run.json {flags}")).exits(0);
        if is_older {
            let text = read(folder.join("run.json"));
            folder.write("run.json", text.replace("\"gate_keys\"", "\"unknown\""));
        }
        folder.write("driftgate.toml", config);
        folder.run("diff --config driftgate.toml run.json")
    };
    let on_a_server = "[gate.a]\nmodel = 'triage'\nreference = 'reference.json'\nurl = 'http://127.0.0.1:9'";
    for is_older in [false, true] {
        diff(gate, "--threads 1 the-same", is_older).exits(0);
        diff(gate, "--set optimization=all", is_older)
            .exits(3)
            .says("set.optimization = basic, but this host ran with set.optimization = all");
        diff(gate, "other", is_older).exits(3).says("ran with model = other");
        diff(gate, "--precision float32", is_older).exits(3).says("was made at float32");
        diff(on_a_server, "--threads 1", is_older).exits(3).says("url = a server, but this host ran with no url");
    }
    diff(gate, "--set batch=row", false).exits(3).says("the gate has no set.batch");
    diff(gate, "--precision float32", false).args(&["--precision", "float32"]).exits(0);
}
