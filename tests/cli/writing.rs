//! What a command may replace, and that it replaces several files together or not at all.

use std::fs;

use crate::support::*;

fn two_gates() -> Folder {
    let folder = Folder::with_models(&["embed", "classify"]);
    folder.write("texts.txt", "The parcel is late\nThank you\n");
    folder.write("classify/generation_config.json", "{}");
    folder.write("adapter.py", "print()");
    folder.run("init embed --requests texts.txt").exits(0);
    folder.run("init classify").exits(0);
    folder
        .write("driftgate.toml", read(folder.join("driftgate.toml")) + "[host.own]\ncommand = 'python3 adapter.py'\n");
    folder
}

#[test]
fn no_output_replaces_a_file_of_the_command_the_config_or_any_gate() {
    let folder = two_gates();
    let used = [
        "texts.txt",
        "driftgate.toml",
        "adapter.py",
        "embed/onnx/model.onnx",
        "classify/tokenizer.json",
        "classify/generation_config.json",
        "./embed/../classify/config.json",
    ];
    let commands = [
        "check --gate embed --report",
        "check --gate embed --markdown",
        "check embed --against-float32 --junit",
        "explain --gate embed --html",
        "renew --gate embed --markdown",
        "record --gate embed --force --output",
        "sweep embed --markdown",
        "validate embed --report",
        "doctor --report",
        "diff references/embed.json references/embed.json --html",
    ];
    for file in used {
        let before = fs::read(folder.join(file)).unwrap();
        for command in commands {
            folder.run(&format!("{command} {file}")).exits(2).says("would be overwritten");
        }
        assert!(fs::read(folder.join(file)).unwrap() == before, "{file}");
    }
}

#[test]
fn a_report_is_replaced_even_inside_a_model_unless_a_gate_has_it_as_its_reference() {
    let folder = two_gates();
    for _ in 0..2 {
        folder.run("check --gate embed --report embed/config-check.json --markdown embed/check.md").exits(0);
    }
    folder.write(
        "other.toml",
        "[gate.a]\nmodel = 'embed'\nreference = 'embed/config-check.json'\n[gate.b]\nmodel = 'classify'",
    );
    let before = read(folder.join("embed/config-check.json"));
    folder.run("check --config other.toml --gate b --report embed/config-check.json").exits(2);
    assert_eq!(read(folder.join("embed/config-check.json")), before);
}

#[test]
fn a_missing_folder_is_created_for_every_output() {
    let folder = two_gates();
    folder
        .run("check --gate embed --report a/b/run.json --junit c/run.xml --markdown d/run.md --html e/run.html")
        .exits(0);
    folder.run("check --gate embed --report f/").exits(0);
    folder.run("record embed --output g/h/reference.json").exits(0);
    folder.run("diff references/embed.json a --report i/diff.json").exits(0);
    for file in
        ["a/b/run.json", "c/run.xml", "d/run.md", "e/run.html", "f/embed.json", "g/h/reference.json", "i/diff.json"]
    {
        assert!(folder.join(file).is_file(), "{file}");
    }
}

#[test]
fn inits_that_run_at_once_keep_every_gate() {
    let folder = Folder::with_models(&["embed"]);
    std::thread::scope(|scope| {
        for number in 0..4 {
            let folder = &folder;
            scope.spawn(move || folder.run(&format!("init embed --gate g{number}")).exits(0));
        }
    });
    folder.run("check").exits(0).says("4 of 4 gates passed");
}

#[test]
fn on_a_disk_that_fills_no_reference_is_replaced() {
    let folder = Folder::with_models(&["embed.gguf", "next-token.gguf"]);
    folder.run("init embed.gguf").exits(0);
    folder.run("init next-token.gguf").exits(0);
    let references = || ["embed", "next-token"].map(|name| read(folder.join(format!("references/{name}.json"))));
    let before = references();
    // The first reference fits in this limit, and the second does not.
    let limit = format!("trap '' XFSZ; ulimit -f {}; exec \"$@\"", (before[0].len() + before[1].len()) / 2 / 512);
    for words in ["renew --accept", "record --force"] {
        folder
            .run(words)
            .under(&["sh", "-c", &limit, "sh"])
            .inside(&*folder)
            .exits(5)
            .says("references/next-token.json");
        assert!(references() == before, "{words}");
    }
    assert_eq!(fs::read_dir(folder.join("references")).unwrap().count(), 2);
}

#[test]
fn the_advice_of_init_works_when_it_is_pasted() {
    let folder = Folder::with_models(&["embed"]);
    folder.write("driftgate.toml", "[host.a40]\ndevice = 'cuda'\n");
    folder.run("check").exits(4).says("driftgate init MODEL --config driftgate.toml");
    folder.run("record embed --output references/embed.json").exits(0);
    folder.run("init embed --config driftgate.toml").exits(2).says("pass --force");
    folder.run("init embed --config driftgate.toml --force").exits(0);
    folder.run("check").exits(0);
    assert!(read(folder.join("driftgate.toml")).contains("[host.a40]"));
}

#[test]
fn a_mistake_in_the_config_file_does_not_unprotect_its_files() {
    let folder = two_gates();
    folder.write("driftgate.toml", read(folder.join("driftgate.toml")) + "tolerence = 0.1\n");
    for file in ["texts.txt", "classify/config.json"] {
        folder.run(&format!("check embed --against-float32 --markdown {file}")).exits(2).says("would be overwritten");
    }
}
