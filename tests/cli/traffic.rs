//! Requests as teams have them, and `record --keep`.

use serde_json::{Value, json};

use crate::small_models::*;
use crate::support::*;

const TEXTS: [&str; 6] = [
    "Refund me, please; now.",
    "She said \"no\",\nand left.",
    "=1+1 <script>alert(1)</script>",
    "Grüße aus 東京",
    "\"Quoted\" first",
    "A tab\tinside",
];
const QUESTIONS: &str = r#"{
  "refund": {"type": "noul", "instructions": "Does the customer ask for a refund?"},
  "team": {"type": "choice", "instructions": "Which team should take this?", "criteria": ["billing", "shipping"]}
}"#;

/// As a spreadsheet writes it.
fn table(separator: &str, header: &str) -> String {
    let cell = |text: &str| match text.contains(['"', '\n']) || text.contains(separator) {
        true => format!("\"{}\"", text.replace('"', "\"\"")),
        false => text.to_owned(),
    };
    let rows = TEXTS.iter().enumerate().map(|(id, text)| [&id.to_string(), &cell(text), "x"].join(separator) + "\n");
    ["Id", header, "Label"].join(separator) + "\n" + &rows.collect::<String>()
}

fn record(name: &str, content: impl AsRef<[u8]>, flags: &[&str], code: i32) -> Printed {
    let folder = Folder::new();
    gate!("record", model("classify"), "--requests", folder.write(name, content), "-o", "-").args(flags).exits(code)
}

fn results(printed: &Printed) -> Value {
    serde_json::from_str::<Value>(&printed.stdout).unwrap()["results"].take()
}

#[test]
fn one_set_of_texts_gives_one_reference_however_it_was_saved() {
    let clean = results(&record("a.jsonl", TEXTS.map(|text| format!("{}\n", json!({"text": text}))).concat(), &[], 0));
    let field = ["--field", "text"];
    let same = |name: &str, content: &[u8], flags: &[&str]| {
        assert_eq!(results(&record(name, content, flags, 0)), clean, "{name}: {}", String::from_utf8_lossy(content));
    };
    for (name, separator) in [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t"), ("a.txt", "\t"), ("export", "|")] {
        same(name, table(separator, "text").as_bytes(), &field);
    }
    let csv = table(",", "text");
    let marked = format!("\u{feff}{csv}");
    same("a.txt", &marked.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>(), &field);
    let saved = [
        marked,
        csv.replace('\n', "\r\n"),
        csv.replace('\n', "\r"),
        csv.trim_end().to_owned(),
        table(",", " TEXT "),
        format!("Tickets of March,,\nText export\n\n{csv},,\n\n"),
        format!("sep=;\n{}", table(";", "Text")),
        csv.replace("x\n3", "x\n,,\n\nId,text,Label\n3"),
    ];
    saved.iter().for_each(|content| same("a.csv", content.as_bytes(), &field));

    same("a.json", serde_json::to_string_pretty(&TEXTS).unwrap().as_bytes(), &[]);
    same("a.json", json!(TEXTS.map(|text| json!({"text": text}))).to_string().as_bytes(), &[]);
    let log = TEXTS.map(|text| format!("{}\n", json!({"id": 7, "request": {"Body": text}, "status": 200}))).concat();
    same("app.log", log.as_bytes(), &["--field", "request.body"]);
}

#[test]
fn a_space_after_each_separator_is_not_part_of_the_text() {
    let field = ["--field", "text"];
    assert_eq!(results(&record("a.csv", "id, text\n1, Hello\n", &field, 0))[0]["request"], json!({"text": "Hello"}));
    assert_eq!(results(&record("a.csv", "id,text\n1, Hello\n", &field, 0))[0]["request"], json!({"text": " Hello"}));
    record("a.csv", "id, text\n1, \"Hello\"\n", &field, 4).says("line 2: there is a space before a quote");
}

#[test]
fn no_row_is_lost_merged_or_read_from_another_column() {
    let field = ["--field", "text"];
    for indexed in [
        ",type,text\n0,mail,Hello\n1,text,Goodbye\n",
        ",text\n0,Hello\n1,text\n",
        "text,,\nid,text,n\n0,Hello,1\n1,a,2\n",
    ] {
        let read = results(&record("a.csv", indexed, &field, 0));
        assert_eq!((&read[0]["request"]["text"], read.as_array().unwrap().len()), (&json!("Hello"), 2), "{indexed}");
    }
    record("a.csv", "id,text\n1,a,\n2,b,\n", &field, 0).says("read 2 rows");
    record("a.csv", "id,text,label\n1,hello, world,\n2,b,c\n", &field, 4).says("line 2: the row has 4 cells");
    record("a.csv", "id,text\n1,a\ntext,id\nb,2\n", &field, 4).says("line 3: the header is repeated");
    record("a.tsv", "id\ttext\n1\t\"Where\n2\tis\n3\tmy 15\"\n", &field, 4)
        .says("1 row if quotes enclose cells, but 3");
}

#[test]
fn rows_are_counted_and_plain_lines_need_no_field() {
    let printed = record("a.txt", "[urgent] Call me, please\r\n\r\n{no JSON}\r\nA \"quote\r\n", &[], 0);
    assert_eq!(results(&printed)[2]["request"], json!({"text": "A \"quote"}));
    printed.says("read 4 rows; skipped 1 empty row");
    record("a.csv", "text,n\na,1\n\n,\n,2\n", &["--field", "text"], 0)
        .says("read 4 rows; skipped 2 empty rows; kept 1 row with empty text");
    let unquoted = record("a.tsv", "text\tn\n\"Great\" value\t1\nA 5\" nail\t2\n", &["--field", "text"], 0);
    assert_eq!(results(&unquoted)[0]["request"]["text"], "\"Great\" value");
    let one_column = record("a.csv", "text\nYes, please\n\"a; b\"\n", &["--field", "text"], 0);
    assert_eq!(results(&one_column)[0]["request"]["text"], "Yes, please");
}

#[test]
fn an_ambiguous_file_gets_a_message_that_names_the_cause() {
    let (field, columns) = (["--field", "text"], r#""Id", "Body", "Label""#);
    for (name, separator) in [("a.csv", ";"), ("a.txt", "\t"), ("export", ",")] {
        record(name, format!("A title\n{}", table(separator, "Body")), &[], 4).says(columns).says("--field");
    }
    record("a.csv", table(",", "Body"), &field, 4).says("no column \"text\"").says(columns);
    record("a.csv", "Text,TEXT\na,b\n", &field, 4).says("several columns are named");
    record("a.csv", "text,n\na,1\nb, c,2\n", &field, 4).says("line 3: the row has 3 cells, but the header has 2");
    record("a.csv", "text,n\nbroken\nline,1\n", &field, 4).says("line 2: the row has 1 cells");
    record("a.csv", "n,text\n1,\"open\n2,b\n", &field, 4).says("line 2: a quote is not closed");
    record("a.csv", b"text\nGr\xfc\xdfe\n", &field, 4).says("line 2: not UTF-8");
    record("a.csv", "text\n\n", &field, 4).says("the file contains no text");
    record("a.jsonl", "{\"body\": \"a\", \"at\": 1}\n", &[], 4).says(r#"--field (found "body", "at")"#);
    record("a.jsonl", "{\"text\": \"a\"}\n{\"event\": 1}\n", &field, 4)
        .says("line 2: the record has no value for \"text\"");
}

#[test]
fn a_decision_model_gets_the_same_questions_for_each_text_and_they_stay_text() {
    let folder = Folder::new();
    let (csv, questions) = (folder.write("a.csv", table(",", "text")), folder.write("q.json", QUESTIONS));
    let record = || gate!("record", ENCODER, "--requests", csv, "--field", "text");
    record().args(&["-o", "-"]).exits(4).says("--questions FILE");
    let misnamed = folder.write("bad.json", r#"{"refund": "Is a refund asked for?"}"#);
    record()
        .args(&["-o", "-", "--questions"])
        .arg(&misnamed)
        .exits(4)
        .says("bad.json: expected a JSON object of questions");
    let reference = folder.save("reference.json", 0, record().arg("--questions").arg(&questions));
    let asked = &read_json(&reference)["results"][2]["request"];
    assert_eq!(*asked, json!({"state": TEXTS[2], "questions": serde_json::from_str::<Value>(QUESTIONS).unwrap()}));

    let [page, markdown, junit] = ["a.html", "a.md", "a.xml"].map(|name| folder.join(name));
    let noisy = Folder::derived("noisy-weights", ENCODER);
    gate!(
        "check",
        noisy,
        "--reference",
        reference,
        "--tolerance",
        "0",
        "--html",
        page,
        "--markdown",
        markdown,
        "--junit",
        junit
    )
    .exits(1);
    assert!(read(&page).contains("=1+1 &#60;script&#62;"));
    assert!([page, markdown, junit].iter().all(|file| !read(file).contains("<script")));
    gate!("check", ENCODER, "--report", csv).exits(2).says("would be overwritten");
}

#[test]
fn keep_takes_the_closest_calls_and_a_spread_with_no_repeats_and_no_rate() {
    let folder = Folder::new();
    let ticket =
        |number: usize| format!("Order {number} is {} late. {}\n", number % 7, "Refund it. ".repeat(number % 3));
    let texts =
        (0..120).map(|number| ticket(number % 100)).collect::<String>() + "Где мой заказ?\n" + &"Long. ".repeat(30);
    let (traffic, questions) = (folder.write("a.txt", texts), folder.write("q.json", QUESTIONS));
    let record = || gate!("record", ENCODER, "--requests", traffic, "--questions", questions);
    let all = read_json(folder.save("all.json", 0, record()))["results"].take();
    let all = all.as_array().unwrap();
    let refund = |result: &Value| number(&result["answers"]["refund"]["probabilities"]["true"]);
    let threshold = format!("refund={}", refund(&all[50]) - 6e-4);
    let file = folder.save("kept.json", 0, record().args(&["--keep", "24", "--threshold", &threshold]));
    let kept = read_json(&file)["results"].as_array().unwrap().clone();

    let hashes: std::collections::HashSet<&Value> = kept.iter().map(|result| &result["request_sha256"]).collect();
    assert_eq!((kept.len(), hashes.len()), (24, 24));
    assert!(kept.iter().all(|result| all.contains(result)));
    assert!(kept.contains(&all[120]) && kept.contains(&all[121]), "the other script, and the longest");
    assert!(kept.iter().any(|result| (refund(result) - refund(&all[50])).abs() < 2e-3), "a close call");
    let report = folder.save("run.json", 0, gate!("check", ENCODER, "--reference", file));
    let drift = &read_json(&report)["drift"];
    assert_eq!((&drift["flip_rate"], &drift["flip_rate_upper_bound"]), (&Value::Null, &Value::Null));
    gate!("check", ENCODER, "--reference", report)
        .arg("-v")
        .exits(0)
        .says("not the flip rate of")
        .never_says("rate may be");
}

#[test]
fn a_value_that_equals_the_field_s_name_is_not_taken_for_the_header() {
    let tables = [
        "id,type,body\n1,image,a cat\n2,text,hello\n3,text,again\n",
        ",type,body\r\n0,text,hello\r\n1,image,a cat\r\n",
        "id,type,body\n1,html,\n3,text,hello\n",
        "id,type,body\n\na,text,hello\nb,text,bye\n",
        "Export,,\nid,type,body\n\n1,text,hello\n\n2,image,a cat\n",
    ];
    for table in tables {
        record("a.csv", table, &["--field", "text"], 4).says("no column \"text\"").says("\"type\", \"body\"");
    }
    for preamble in ["Export,May,\n", "Exported,on,Monday\n\n"] {
        let printed = record("a.csv", format!("{preamble}id,type,text\n1,text,hello\n"), &["--field", "text"], 0);
        assert_eq!(results(&printed)[0]["request"]["text"], "hello");
    }
}

#[test]
fn id_field_names_the_cases() {
    let flags = ["--field", "text", "--id-field", "ticket"];
    let log = "{\"ticket\": \"T-7\", \"text\": \"a\"}\n{\"ticket\": 8, \"text\": \"b\"}";
    for (name, content) in [("a.csv", "Title\nTicket;text\nT-7;a\n\n8;b\n"), ("a.jsonl", log)] {
        let results = results(&record(name, content, &flags, 0));
        assert_eq!([&results[0]["id"], &results[1]["id"]], ["T-7", "8"]);
    }
    record("a.csv", "ticket,text\n7,a\n7,b\n", &flags, 4).says("two cases have the id '7'");
    record("a.csv", "ticket,text\n7,a\n,b\n", &flags, 4).says("row 2 has no id");
    record("a.csv", "id,text\n7,a\n", &flags, 4).says("--id-field: there is no column \"ticket\"");
    record("a.csv", "text\na\n", &["--field", "text", "--id-field", "Text"], 2).says("the text itself");
    record("a.txt", "a\n", &flags[2..], 2).says("needs --field");
}

#[test]
fn a_binary_format_is_named_with_the_way_out() {
    let formats: [(&[u8], _, _); 3] = [
        (b"PAR1\x15\x00", "Parquet", "CSV"),
        (b"PK\x03\x04\x14\x00", "xlsx", "CSV"),
        (b"\x28\xb5\x2f\xfd\x00", "zstd", "zstd -d"),
    ];
    for (start, format, way_out) in formats {
        record("requests", start, &["--field", "text"], 4).says(format).says(way_out).never_says("UTF-8");
    }
    record("a.txt", "PAR1 is the name of a protein\n", &[], 0);
}

#[test]
fn new_requests_are_refused_by_check_and_recorded_by_renew() {
    let folder = Folder::with_models(&["embed"]);
    folder.write("old.csv", "text\nThe parcel is late\nThank you\n");
    folder.write("new.csv", "text\nThank you\nWhere is my refund?\nHello\n");
    folder.run("record embed -o r.json --requests old.csv --field text").exits(0);
    let run = |command: &str, file: &str| {
        folder.run(&format!("{command} embed --reference r.json --requests {file} --field text"))
    };
    for command in ["check", "explain", "sweep"] {
        run(command, "new.csv").exits(2).says("new.csv has 2 requests that r.json has no answer for");
    }
    run("check", "old.csv").exits(0).says("old.csv has no new request");
    run("renew", "new.csv").exits(0).says("--accept records them");
    run("renew --accept", "new.csv").exits(0).says("RENEWED");
    let renewed = read_json(folder.join("r.json"));
    let texts = Vec::from_iter(renewed["results"].as_array().unwrap().iter().map(|it| &it["request"]["text"]));
    assert_eq!(texts, ["Thank you", "Where is my refund?", "Hello"]);

    folder.run("record embed -o r.json --requests new.csv --field text --keep 2 --force").exits(0);
    run("check", "new.csv").exits(0);
    folder.run("record embed -o r.json --requests old.csv --field text --redact --force").exits(0);
    folder.write("old.csv", read(folder.join("old.csv")) + "A later one\n");
    run("check", "old.csv").exits(2).says("1 request that r.json has no answer for");
}
