//! The manual stays true: its commands run, and it names every flag.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use crate::support::*;

fn pages() -> Vec<String> {
    let docs = fs::read_dir(format!("{ROOT}/docs")).unwrap().map(|page| page.unwrap().path());
    docs.filter(|page| page.extension().is_some_and(|extension| extension == "md"))
        .chain([Path::new(ROOT).join("README.md")])
        .map(read)
        .collect()
}

fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    page.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

/// The name and the text of each block that starts as ```` ```csv title=NAME ````.
fn shown_files(page: &str) -> impl Iterator<Item = (&str, &str)> {
    let blocks = page.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'));
    blocks.filter_map(|(start, text)| Some((start.split_once(" title=")?.1, text)))
}

/// The first of `shown` that was not printed, in order. Spacing does not count, and `...` stands for anything.
fn first_not_printed<'a>(shown: &[&'a str], printed: &str) -> Option<&'a str> {
    let squeezed = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    let mut printed = printed.lines().map(squeezed);
    shown.iter().copied().filter(|line| !["", "..."].contains(&line.trim())).find(|line| {
        let parts: Vec<_> = squeezed(line).split("...").map(|part| fancy_regex::escape(part).into_owned()).collect();
        let pattern = fancy_regex::Regex::new(&format!("^{}$", parts.join(".*"))).unwrap();
        !printed.any(|line| pattern.is_match(&line).unwrap())
    })
}

/// A `console` block's commands run in order, in one folder per page. `# exits N` states a nonzero exit code.
/// For an earlier release's pages only the exit codes are checked, since messages may be reworded.
pub fn run_console_blocks(pages: &[String], checks_output: bool) {
    let binary = Path::new(env!("CARGO_BIN_EXE_driftgate")).parent().unwrap();
    let path = format!("{}:{}:{}", binary.display(), tools().join("bin").display(), std::env::var("PATH").unwrap());
    let (mut ran, mut wrong) = (0, Vec::new());
    for page in pages {
        let folder = Folder::new();
        for name in ["packages", "fixtures", "references/smollm2", "scripts"] {
            fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
            symlink(Path::new(ROOT).join(name), folder.join(name)).unwrap();
        }
        shown_files(page).for_each(|(name, text)| _ = folder.write(name, text));
        let transcript = format!("\n{}", blocks(page, "console").concat().replace("\\\n", ""));
        for step in transcript.split("\n$ ").skip(1) {
            let (line, shown) = step.split_once('\n').unwrap_or((step, ""));
            let mut shell = Command::new("sh");
            shell.args(["-c", line]).current_dir(&*folder).env("PATH", &path).env("VIRTUAL_ENV", tools());
            let code = line.rsplit_once("# exits ").map_or(0, |(_, code)| code.parse().unwrap());
            let Printed { stdout, stderr } = Invocation(shell).exits(code);
            let missing =
                first_not_printed(&Vec::from_iter(shown.lines()), &(stderr + &stdout)).filter(|_| checks_output);
            wrong.extend(missing.map(|shown| format!("`{line}` does not print:\n{shown}\nIt prints:\n{stdout}")));
            ran += 1;
        }
    }
    assert!(ran > 15 && wrong.is_empty(), "{}", wrong.join("\n"));
}

/// An `sh` block needs a GPU, a server or a model that is not here. Its commands are run where every file that they name
/// is missing, so each stops before it reaches a server, and must do so with no usage error.
pub fn parse_sh_blocks(pages: &[String]) {
    let text: String = pages.iter().flat_map(|page| blocks(page, "sh")).collect::<String>().replace("\\\n", "");
    let commands: Vec<&str> = text.lines().filter_map(|line| line.strip_prefix("driftgate ")).collect();
    assert!(commands.len() > 5);
    for command in commands {
        assert!(!is_usage_error(command), "driftgate {command}");
    }
}

fn is_usage_error(command: &str) -> bool {
    let folder = Folder::new();
    folder.write("driftgate.toml", "[gate.example]\nmodel = \"missing\"\nreference = \"missing.json\"\n");
    let words = shlex::split(command).unwrap();
    // With no PATH, `runtime install` finds no pip.
    let mut invocation = gate!().inside(&*folder).env("PATH", "").with_data_in(&folder);
    invocation.0.env_remove("VIRTUAL_ENV").args(words).output().unwrap().status.code() == Some(2)
}

#[test]
fn console_commands_run_as_shown() {
    run_console_blocks(&pages(), true);
}

#[test]
fn other_commands_are_well_formed() {
    parse_sh_blocks(&pages());
}

#[test]
fn the_reference_names_every_flag() {
    let reference = read(format!("{ROOT}/docs/reference.md"));
    for command in ["init", "check", "record", "renew", "diff", "explain", "sweep", "validate", "doctor"] {
        for flag in gate!(command, "-h")
            .exits(0)
            .stdout
            .split(|it: char| !it.is_alphanumeric() && it != '-')
            .filter(|word| word.starts_with("--") && *word != "--help")
        {
            assert!(reference.contains(flag), "docs/reference.md lacks {flag}");
        }
    }
}

#[test]
fn completions_and_the_manual_page_know_the_flags() {
    gate!("completions", "bash").exits(0).says("--tie-margin");
    gate!("man").exits(0).says(".TH driftgate").says(r"tie\-margin");
}

#[test]
fn stale_output_and_a_malformed_command_are_caught() {
    let printed = "PASS  model: fine\n  drift   0.5, of 1\n";
    assert_eq!(first_not_printed(&["PASS model: fine", "", "drift ..., of 1"], printed), None);
    assert_eq!(first_not_printed(&["drift ...", "PASS model: fine"], printed), Some("PASS model: fine"));
    assert_eq!(first_not_printed(&["PASS model"], printed), Some("PASS model"));
    for command in ["check ./m --devise cuda", "check ./m --api tei", "check ./m --set flash=on", "record ./m"] {
        assert!(is_usage_error(command), "{command}");
    }
}
