//! Under `--redact`, no malformed request or reply gets its text into any output.

use std::fs;
use std::sync::{Arc, Mutex};

use proptest::prelude::*;
use serde_json::{Value, json};

use crate::mock_server::{respond, serve};
use crate::model_servers::Served;
use crate::support::*;

/// The digits leak too if they are given as a number.
const MARKER: &str = "zq4111111111";
const DIGITS: u64 = 4111111111;
const REPORTS: &str = "--report out/r.json --junit out/r.xml --markdown out/r.md --html out/r.html";

/// Runs `words` with `--redact`, and returns its exit code once no output has been found to hold the marker.
fn leaks_nothing(folder: &Folder, words: &str, more: &[&str]) -> i32 {
    let _ = fs::remove_dir_all(folder.join("out"));
    let output = folder.run(words).args(more).arg("--redact").0.output().unwrap();
    let files = fs::read_dir(folder.join("out")).into_iter().flatten().map(|entry| entry.unwrap().path());
    let printed = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    for text in files.filter(|path| path.is_file()).map(read).chain(printed) {
        let leak = text.lines().find(|line| line.contains(&DIGITS.to_string()) || line.contains("panicked"));
        assert!(leak.is_none(), "{words} {more:?}: {leak:?}");
    }
    output.status.code().unwrap()
}

/// The JSON pointer of every value.
fn places(value: &Value, at: String) -> Vec<String> {
    let inner: Vec<String> = match value {
        Value::Object(members) => members.iter().flat_map(|(key, it)| places(it, format!("{at}/{key}"))).collect(),
        Value::Array(items) => (0..).zip(items).flat_map(|(index, it)| places(it, format!("{at}/{index}"))).collect(),
        _ => Vec::new(),
    };
    [vec![at], inner].concat()
}

/// `value` with the marker in place of one of its values, as one of several types, or in place of a key.
fn damaged(mut value: Value, place: prop::sample::Index, how: usize) -> String {
    let pointer = place.get(&places(&value, String::new())).clone();
    let part = value.pointer_mut(&pointer).unwrap();
    match (how, part.as_object_mut()) {
        (0, Some(members)) if !pointer.ends_with("/questions") => {
            let first = members.keys().next().cloned().and_then(|key| members.shift_remove(&key));
            members.insert(MARKER.into(), first.unwrap_or_default());
        }
        (0 | 1, _) => *part = json!(MARKER),
        (2, _) => *part = json!(DIGITS),
        (3, _) => *part = json!([MARKER, [MARKER]]),
        // A question's id names it in reports, and is not private.
        (4, _) if !pointer.ends_with("/questions") => *part = json!({MARKER: MARKER}),
        _ => {
            *part = json!("BROKEN");
            return value.to_string().replace("\"BROKEN\"", &format!("{{\"{MARKER}\": {MARKER}"));
        }
    }
    value.to_string()
}

#[test]
fn a_malformed_request_is_not_quoted() {
    let folder = Folder::with_models(&["classify", "rerank", "next-token"]);
    std::os::unix::fs::symlink(ENCODER, folder.join("decision")).unwrap();
    let question = json!({"type": "choice", "instructions": MARKER, "criteria": {MARKER: MARKER, "other": null}});
    let requests = [
        ("classify", json!({"request": {"text": MARKER, "text_pair": MARKER}})),
        ("rerank", json!({"query": MARKER, "documents": [MARKER, "other"]})),
        ("next-token", json!({"messages": [{"role": "user", "content": MARKER}]})),
        ("decision", json!({"state": MARKER, "questions": {"topic": question}})),
    ];
    let commands = [
        format!("check --against-float32 {REPORTS}"),
        "record --output out/r.json".to_owned(),
        "init --config out/driftgate.toml".to_owned(),
    ];
    let refused = Mutex::new(0);
    let inputs = (0..requests.len(), any::<prop::sample::Index>(), 0..6_usize, 0..commands.len());
    let check = |(task, place, how, command): (usize, _, _, usize)| {
        let (model, request) = &requests[task];
        folder.write("requests.jsonl", damaged(request.clone(), place, how));
        let code = leaks_nothing(&folder, &commands[command], &[model, "--requests", "requests.jsonl"]);
        *refused.lock().unwrap() += usize::from(code == 4);
        Ok(())
    };
    seeded(150).run(&inputs, check).unwrap();
    assert!(*refused.lock().unwrap() > 75, "most of them must take the path of an error");
}

#[test]
fn a_table_without_its_header_is_not_quoted() {
    let folder = Folder::with_models(&["embed"]);
    let tables = [
        format!("1,{MARKER}\n2,{MARKER}\n"),
        format!("text,{MARKER},text\na,b,c\n"),
        format!("1,{MARKER}\n2,text\n3,a\n"),
    ];
    for table in tables {
        folder.write("texts.csv", table);
        for command in
            [&format!("check --against-float32 {REPORTS}"), "sweep --report out/r.json", "init --config out/a.toml"]
        {
            assert_eq!(leaks_nothing(&folder, command, &["embed", "--requests", "texts.csv"]), 4);
        }
    }
    assert_eq!(leaks_nothing(&folder, "record embed -o out/r.json --requests texts.csv --field body", &[]), 4);
    folder.run("record embed -o r.json --requests texts.csv --field body").exits(4).says(MARKER);
}

#[test]
fn a_malformed_reply_is_not_quoted() {
    let folder = Folder::with_models(&["classify", "rerank", "embed"]);
    folder.write("text.jsonl", json!({"text": MARKER}).to_string());
    folder.write("search.jsonl", json!({"query": MARKER, "documents": [MARKER]}).to_string());
    for (model, requests) in [("classify", "text"), ("embed", "text"), ("rerank", "search")] {
        folder.run(&format!("record {model} --requests {requests}.jsonl -o {model}.json")).exits(0);
    }
    let replies = [
        ("rerank", "tei", json!([{"index": 0, "score": 1.5}])),
        ("classify", "tei", json!([{"label": "negative", "score": 1.5}, {"label": "neutral", "score": 0.5}])),
        (
            "classify",
            "vllm",
            json!({"tokens": [1], "data": [{"index": 0, "label": "neutral", "probs": [1.5, 0.5, 0.1]}]}),
        ),
        ("embed", "openai", json!({"data": [{"index": 0, "embedding": [0.6]}]})),
        ("rerank", "llama-server", json!({"results": [{"index": 0, "relevance_score": 1.5}]})),
        ("classify", "command", json!({"probabilities": {"negative": 0.4, "neutral": 0.6}, "tokens": [1]})),
        ("embed", "command", json!({"error": {"type": "request_refused", "message": MARKER}})),
    ];
    let response = Arc::new(Mutex::new(String::new()));
    let shared = Arc::clone(&response);
    let url = serve(move |incoming| match incoming.body.is_empty() {
        true => respond("404 Not Found", ""),
        false => shared.lock().unwrap().clone(),
    });
    let statuses = prop::sample::select(vec!["200 OK", "200 OK", "200 OK", "200 OK", "400 Bad", "500 Broken"]);
    // A number in a reply is a figure, which a report shows.
    let ways = prop::sample::select(vec![0, 1, 3, 4, 5]);
    let check = |(which, place, how, status): (usize, _, _, _)| {
        let (model, api, reply) = &replies[which];
        let reply = damaged(reply.clone(), place, how);
        *response.lock().unwrap() = respond(status, &reply);
        folder.write("reply.json", reply + "\n");
        let runner: &[&str] = match *api {
            "command" => &["--command", "read line; echo $line >&2; cat reply.json"],
            api => &["--url", &url, "--api", api],
        };
        let check = format!("check --reference {model}.json");
        assert!([1, 5].contains(&leaks_nothing(&folder, &format!("{check} {REPORTS}"), runner)));
        // A host that forgot the flag must not leak through the fleet's report either.
        folder.run(&format!("{check} --report host.json")).args(runner).0.output().unwrap();
        assert_ne!(leaks_nothing(&folder, &format!("diff {model}.json host.json {REPORTS}"), &[]), 0);
        Ok(())
    };
    seeded(120).run(&(0..replies.len(), any::<prop::sample::Index>(), ways, statuses), check).unwrap();
}

#[test]
fn init_and_renew_keep_the_texts_out_of_the_files_that_are_committed() {
    let folder = Folder::with_models(&["embed"]);
    folder.write("texts.txt", format!("{MARKER}\nAnother one\n"));
    assert_eq!(leaks_nothing(&folder, "init embed --requests texts.txt --config out/driftgate.toml", &[]), 0);
    assert!(!read(folder.join("out/references/embed.json")).contains(MARKER));
    assert_eq!(folder.run("check --config out/driftgate.toml").report(0)["redacted"], true);

    folder.run("record embed --requests texts.txt -o plain.json").exits(0);
    assert_eq!(leaks_nothing(&folder, "renew embed --reference plain.json --accept", &[]), 0);
    assert!(!read(folder.join("plain.json")).contains(MARKER));
    folder.run("check embed --reference plain.json --requests texts.txt").exits(0);

    folder.run("init embed --gate later --requests texts.txt").exits(0);
    folder.run("renew --redact --accept").exits(0);
    folder.run("check").exits(0);
    folder.run("init embed --redact").exits(0).says("only some gates have `redact`");
    folder.run("check --gate embed").exits(0);
}

#[test]
fn init_does_not_save_a_secret() {
    let folder = Folder::with_models(&["embed"]);
    let init = |command| folder.run("init embed --command").arg(command);
    init("API_KEY=hunter2 ./serve").exits(2).says("seems to hold a secret").never_says("hunter2");
    folder.run("init embed --url http://user:hunter2@127.0.0.1").exits(2).never_says("hunter2");
    assert!(!folder.join("driftgate.toml").exists());
    init("API_KEY=$API_KEY ./serve --token-file /run/token").exits(0);
}

#[test]
fn a_wrong_template_or_context_is_reported_without_the_chat() {
    let folder = Folder::new();
    let chat = json!({"messages": [{"role": "user", "content": format!("{MARKER} ").repeat(40)}]});
    let requests = folder.write("chats.jsonl", chat.to_string());
    let served = Served::plain_words(&["long-context"], &["--requests", requests.to_str().unwrap()]);
    for flags in [["--chat-template", "chatml"], ["--ctx-size", "256"]] {
        let server = served.llama_server(&flags);
        for (command, api) in [("check", "llama-server"), ("explain", "llama-server"), ("check", "openai")] {
            let words = format!("{command} {REPORTS} --wait 60 --positions 2 --api {api} --url {}", server.url);
            assert_eq!(leaks_nothing(&folder, &words, &["--reference", served.reference.to_str().unwrap()]), 1);
        }
    }
}
