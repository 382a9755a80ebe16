//! Runs and models that are large for their host.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::PathBuf;

use serde_json::json;

use crate::small_models::{change, changed_folder, changed_gguf, model};
use crate::support::*;

const GIB: u64 = 1 << 30;

/// Limits the address space of the parent process and of its worker.
fn within(bytes: u64, invocation: Invocation) -> Invocation {
    // Each thread reserves an arena of its own, which would tie the outcome to the number of cores.
    invocation.under(&["prlimit", &format!("--as={bytes}")]).env("RAYON_NUM_THREADS", "1").env("MALLOC_ARENA_MAX", "1")
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "macOS cannot limit memory")]
fn weights_that_do_not_fit_in_memory_are_refused_with_their_size() {
    let folder = changed_gguf("f16");
    let file = folder.join("model.gguf");
    let reference = folder.save("reference.json", 0, gate!("record", file));
    let check = || within(GIB / 4, gate!("check", file, "--reference", reference, "--threads", "1"));
    check().exits(0);
    File::options().write(true).open(&file).unwrap().set_len(GIB / 2).unwrap();
    check().exits(5).says("the weights need 512.00 MiB of memory, but `ulimit -v` leaves only 256.00 MiB");
}

fn tickets(count: usize) -> String {
    (0..count).map(|number| format!("ticket {number} is about a refund\n")).collect()
}

#[test]
fn weights_that_are_dequantized_as_needed_give_the_answers_of_an_f32_file() {
    for kind in ["q8_0", "bf16", "large-vocabulary", "quantized-experts"] {
        let (stored, upcast) = (changed_gguf(kind), changed_gguf(kind));
        change("f32", upcast.join("model.gguf"));
        let record = gate!("record", upcast, "--requests", upcast.write("texts.txt", tickets(3)));
        let reference = upcast.save("reference.json", 0, record);
        let check = |model: &Folder| gate!("check", *model, "--reference", reference, "--threads", "2");
        let (exact, expected) = (check(&stored).args(&["--precision", "float32"]), check(&upcast));
        let [run, expected] = [exact.report(0), expected.args(&["--precision", "float32"]).report(0)];
        assert!(run["results"] == expected["results"] && run["placement"] == expected["placement"], "{kind}");
        assert_eq!((&run["max_abs_dp"], &run["runtime"]["partly_exact"]), (&json!(0.0), &json!(null)), "{kind}");
        check(&stored).args(&["--precision", "exact", "--tolerance", "1e-6"]).exits(1).says("partly exact");
    }
}

#[test]
fn the_weights_are_copied_only_for_a_long_run() {
    const COPIES: &str = "converting the weights to F32 needs";
    let folder = changed_gguf("q8_0");
    let record = |texts| {
        let requests = folder.write("texts.txt", tickets(texts));
        gate!("record", folder, "--requests", requests, "--force", "--output", folder.join("reference.json"))
    };
    record(3).exits(0).never_says(COPIES);
    record(60).exits(0).says(COPIES);
}

#[test]
fn a_run_with_more_answers_than_are_held_is_judged_to_its_last_position() {
    let (folder, model) = (Folder::new(), model("next-token.gguf"));
    let texts = String::from_iter((0..200).map(|number| format!("{number} {}\n", "a late refund ".repeat(40))));
    let reference =
        folder.save("reference.json", 0, gate!("record", model, "--requests", folder.write("texts.txt", texts)));
    let check = gate!("check", model, "--reference", reference, "--skip-path", "batch", "--skip-path", "decode");
    let run = folder.save("run.json", 0, check);
    let text = read(&run);
    let first = text.rfind(r#""probabilities": {"#).unwrap();
    let (start, end) = (first + text[first..].find(": 0.").unwrap(), first + text[first..].find(',').unwrap());
    fs::write(&run, [&text[..start], ": 0.0", &text[end..]].concat()).unwrap();
    let host = &gate!("diff", reference, run).report(1)["hosts"][0];
    assert_eq!((&host["questions"], &host["cases_passed"]), (&json!(200 * 64), &json!(199)));
    assert_eq!(host["failures"][0]["questions"]["63"]["ok"], false);
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "macOS cannot limit memory")]
fn a_run_is_read_without_holding_its_text() {
    let folder = Folder::new();
    let reference = folder.save("reference.json", 0, gate!("record", model("embed")));
    let run = folder.save("run.json", 0, gate!("check", model("embed"), "--reference", reference));
    let mut padded = File::options().append(true).open(&run).unwrap();
    io::copy(&mut io::repeat(b' ').take(GIB / 8), &mut padded).unwrap();
    within(GIB / 8, gate!("diff", reference, run)).exits(0);
    padded.write_all(b"}").unwrap();
    gate!("diff", reference, run).exits(4).says("run.json");
}

#[test]
fn a_vector_is_saved_on_one_line_and_read_in_any_layout() {
    let folder = Folder::new();
    let reference = folder.save("reference.json", 0, gate!("record", model("embed")));
    let line = read(&reference).lines().find(|line| line.contains(r#""embedding": ["#)).unwrap().to_owned();
    assert_eq!(line.matches(',').count(), 32);
    fs::write(&reference, format!("{:#}", read_json(&reference))).unwrap();
    let check = gate!("check", model("embed"), "--reference", reference, "--precision", "float32");
    assert_eq!(number(&check.report(0)["max_abs_dp"]), 0.0);
}

fn search(folder: &Folder, query: &str) -> PathBuf {
    let documents = Vec::from_iter((0..1024).map(|number| format!("{number} {}", "a late refund ".repeat(30))));
    folder.write("search.jsonl", json!({"query": query, "documents": documents}).to_string())
}

#[test]
fn a_query_of_megabytes_gives_the_scores_of_its_start() {
    for name in ["rerank", "rerank.gguf"] {
        let rankings = [100, 100_000].map(|repeats| {
            let folder = Folder::new();
            let record = gate!(
                "record",
                model(name),
                "--task",
                "rerank",
                "--requests",
                search(&folder, &"where is my refund ".repeat(repeats))
            );
            read_json(folder.save("reference.json", 0, record))["results"][0]["answers"]["ranking"].take()
        });
        assert!(rankings[0] == rankings[1] && rankings[0]["scores"].as_array().unwrap().len() == 1024, "{name}");
    }
}

#[test]
fn a_large_request_to_an_int8_reranker_is_divided_unless_it_must_stay_whole() {
    let folder = changed_folder("dynamic-int8", "rerank");
    let record = |settings: &[&str]| {
        let record =
            gate!("record", folder, "--precision", "fast", "--requests", search(&folder, "where is my refund"));
        folder.save("reference.json", 0, record.arg("--force").args(settings))
    };
    let largest_batch = |reference: PathBuf| {
        let check = gate!("check", folder, "--reference", reference, "--skip-path", "batch", "--tolerance", "0");
        check.report(0)["runtime"]["execution"]["largest_batch"].take()
    };
    assert_eq!(largest_batch(record(&[])), 512);
    // The last release ran it whole, and did not say so.
    record(&["--set", "batch=request"]);
    assert_eq!(largest_batch(folder.edit("reference.json", |run| run["runtime"]["execution"] = json!(null))), 1024);
}
