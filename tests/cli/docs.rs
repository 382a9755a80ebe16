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

/// A `console` block's commands run in order, in a folder of the page's own. `# exits N` states another code than 0.
pub fn run_console_blocks(pages: &[String]) {
    let binary = Path::new(env!("CARGO_BIN_EXE_driftgate")).parent().unwrap();
    let path = format!("{}:{}:{}", binary.display(), tools().join("bin").display(), std::env::var("PATH").unwrap());
    let mut ran = 0;
    for page in pages {
        let folder = Folder::new();
        for name in ["packages", "fixtures", "references/smollm2", "scripts"] {
            fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
            symlink(Path::new(ROOT).join(name), folder.join(name)).unwrap();
        }
        shown_files(page).for_each(|(name, text)| _ = folder.write(name, text));
        for line in
            blocks(page, "console").concat().replace("\\\n", "").lines().filter_map(|line| line.strip_prefix("$ "))
        {
            let mut shell = Command::new("sh");
            shell.args(["-c", line]).current_dir(&*folder).env("PATH", &path).env("VIRTUAL_ENV", tools());
            Invocation(shell).exits(line.rsplit_once("# exits ").map_or(0, |(_, code)| code.parse().unwrap()));
            ran += 1;
        }
    }
    assert!(ran > 15);
}

/// An `sh` block needs a GPU, a server or a model that is not here, so its commands are parsed and not run.
pub fn parse_sh_blocks(pages: &[String]) {
    let text: String = pages.iter().flat_map(|page| blocks(page, "sh")).collect::<String>().replace("\\\n", "");
    let commands: Vec<&str> = text.lines().filter_map(|line| line.strip_prefix("driftgate ")).collect();
    assert!(commands.len() > 5);
    for command in commands {
        let words = shlex::split(command).unwrap();
        gate!().args(&words.iter().map(String::as_str).collect::<Vec<_>>()).arg("--help").exits(0);
    }
}

#[test]
fn console_commands_run_as_shown() {
    run_console_blocks(&pages());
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
