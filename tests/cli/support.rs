use std::ffi::OsStr;
use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use serde_json::Value;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");
pub const ENCODER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packages/triage-encoder");
pub const CAUSAL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packages/triage-causal");

/// A driftgate command line, from words and paths.
macro_rules! gate {
    ($($word:expr),* $(,)?) => { $crate::support::Invocation::new()$(.arg(&$word))* };
}
pub(crate) use gate;

/// The Python environment that `scripts/test` makes.
pub fn tools() -> PathBuf {
    let tools = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("tools");
    assert!(tools.exists(), "run scripts/test once: it installs ONNX Runtime and the Python tools");
    tools
}

pub fn tool(name: &str) -> Command {
    let mut command = Command::new(tools().join("bin").join(name));
    command.env("ORT_DISABLE_TELEMETRY", "1");
    command
}

/// ONNX Runtime 1.23.2, whose optimizer has bugs that later versions fixed.
pub fn older_runtime() -> &'static Path {
    static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| install_runtime("1.23.2"));
    &LIBRARY
}

pub fn install_runtime(version: &str) -> PathBuf {
    let install = gate!("runtime", "install", "--version", version);
    install.with_data_in(Path::new(env!("CARGO_TARGET_TMPDIR")).join(version)).exits(0).stdout.trim().into()
}

pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub struct Invocation(pub Command);

impl Invocation {
    pub fn new() -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_driftgate"));
        command
            .env("VIRTUAL_ENV", tools())
            .env_remove("ORT_DYLIB_PATH")
            .env_remove("DRIFTGATE_TOKEN")
            .stdin(Stdio::null());
        Self(command)
    }

    pub fn arg(mut self, word: &(impl AsRef<OsStr> + ?Sized)) -> Self {
        self.0.arg(word);
        self
    }

    /// Valgrind hides VNNI, so that int8 matmuls saturate on any x86 host.
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    pub fn without_vnni(self) -> Self {
        match read("/proc/cpuinfo").contains("vnni") {
            true => self.under(&["valgrind", "--quiet", "--tool=none", "--trace-children=yes"]),
            false => self,
        }
    }

    /// The same command, started by `wrapper`.
    pub fn under(self, wrapper: &[&str]) -> Self {
        let mut command = Command::new(wrapper[0]);
        command.args(&wrapper[1..]).arg(self.0.get_program()).args(self.0.get_args()).stdin(Stdio::null());
        command.current_dir(self.0.get_current_dir().unwrap_or(Path::new(".")));
        for (name, value) in self.0.get_envs() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        Self(command)
    }

    pub fn args(mut self, words: &[&str]) -> Self {
        self.0.args(words);
        self
    }

    pub fn inside(mut self, folder: impl AsRef<Path>) -> Self {
        self.0.current_dir(folder);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    /// Where `runtime install` keeps its copy. A Mac has no variable for that folder alone.
    pub fn with_data_in(self, folder: impl AsRef<OsStr>) -> Self {
        self.env(if cfg!(target_os = "macos") { "HOME" } else { "XDG_DATA_HOME" }, folder)
    }

    #[track_caller]
    pub fn exits(mut self, code: i32) -> Printed {
        let output = self.0.output().unwrap();
        let printed = Printed {
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        };
        assert_eq!(output.status.code(), Some(code), "{:?}\n{}{:.4000}", self.0, printed.stderr, printed.stdout);
        assert!(!printed.stderr.contains("panicked"), "{}", printed.stderr);
        printed
    }

    /// The JSON report, which must agree with the exit code.
    #[track_caller]
    pub fn report(self, code: i32) -> Value {
        let report: Value = serde_json::from_str(&self.args(&["--report", "-"]).exits(code).stdout).unwrap();
        assert_eq!((&report["passed"], &report["exit_code"]), (&(code == 0).into(), &code.into()));
        report
    }
}

pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

impl Printed {
    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        assert!(
            self.stdout.contains(words) || self.stderr.contains(words),
            "no {words:?} in:\n{}{}",
            self.stderr,
            self.stdout
        );
        self
    }

    #[track_caller]
    pub fn never_says(self, words: &str) -> Self {
        assert!(
            !self.stdout.contains(words) && !self.stderr.contains(words),
            "{words:?} in:\n{}{}",
            self.stderr,
            self.stdout
        );
        self
    }
}

/// Runs a property test on the same inputs every time.
pub fn seeded(cases: u32) -> TestRunner {
    let config = Config { cases, failure_persistence: None, max_shrink_iters: 0, ..Config::default() };
    TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha))
}

pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

pub fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_str(&read(path)).unwrap()
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Text as editors and shells really save it.
pub fn ways_to_save(text: &str) -> Vec<Vec<u8>> {
    let marked = format!("\u{feff}{text}");
    let utf16 = |order: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(order).collect();
    let texts = [
        marked.clone(),
        text.replace('\n', "\r\n"),
        format!("\n{}", text.replace('\n', "\n \n")),
        text.trim_end().to_owned(),
    ];
    texts.into_iter().map(String::into_bytes).chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]).collect()
}

/// A temporary folder, which may hold a package.
pub struct Folder(TempDir);

impl Deref for Folder {
    type Target = Path;

    fn deref(&self) -> &Path {
        self.0.path()
    }
}

impl AsRef<OsStr> for Folder {
    fn as_ref(&self) -> &OsStr {
        self.as_os_str()
    }
}

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn copy_of(package: impl AsRef<Path>) -> Self {
        let folder = Self::new();
        succeed(Command::new("cp").arg("-RL").arg(package.as_ref().join(".")).arg(&folder));
        folder
    }

    /// A copy with changed weights: see `scripts/plant-fault --list`.
    pub fn derived(kind: &str, package: &str) -> Self {
        let folder = Self::new();
        succeed(tool("python").arg(format!("{ROOT}/scripts/plant-fault")).args([kind, package]).arg(&folder));
        folder
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.join(name), content).unwrap();
        self.join(name)
    }

    pub fn edit(&self, name: &str, change: impl FnOnce(&mut Value)) -> PathBuf {
        let mut value = read_json(self.join(name));
        change(&mut value);
        self.write(name, value.to_string())
    }

    /// Replaces a file, and its hash in the manifest.
    pub fn replace(&self, name: &str, content: impl AsRef<[u8]>) {
        let old = sha256(fs::read(self.join(name)).unwrap());
        self.write("noulxp.json", read(self.join("noulxp.json")).replace(&old, &sha256(&content)));
        self.write(name, content);
    }

    pub fn edit_hashed(&self, name: &str, change: impl FnOnce(&mut Value)) {
        let mut value = read_json(self.join(name));
        change(&mut value);
        self.replace(name, value.to_string());
    }

    /// Changes the conformance file's first case alone: the others hold numbers that `Value` would round.
    pub fn edit_first_case(&self, change: impl FnOnce(&mut Value)) {
        let text = read(self.join("conformance.jsonl"));
        let (first, rest) = text.split_once('\n').unwrap();
        let mut case = serde_json::from_str(first).unwrap();
        change(&mut case);
        self.replace("conformance.jsonl", format!("{case}\n{rest}"));
    }

    /// Runs a command that ends in `--output` or `--report`, and returns that file.
    #[track_caller]
    pub fn save(&self, name: &str, code: i32, invocation: Invocation) -> PathBuf {
        let flag =
            if invocation.0.get_args().next().is_some_and(|word| word == "record") { "--output" } else { "--report" };
        invocation.arg(flag).arg(&self.join(name)).exits(code);
        self.join(name)
    }

    /// A command line without quotes, run in this folder.
    pub fn run(&self, words: &str) -> Invocation {
        gate!().args(&words.split(' ').collect::<Vec<_>>()).inside(&**self)
    }

    /// Adds copies of small models, each under its own name.
    pub fn with_models(names: &[&str]) -> Self {
        let folder = Self::new();
        succeed(
            Command::new("cp").arg("-R").args(names.iter().map(|name| crate::small_models::model(name))).arg(&folder),
        );
        folder
    }
}

/// A `--command` that answers from the encoder's conformance file: see tests/tools/replay.py.
pub fn replay(mode: &str) -> String {
    shlex::try_join([
        "python3",
        &format!("{ROOT}/tests/tools/replay.py"),
        &format!("{ENCODER}/conformance.jsonl"),
        mode,
    ])
    .unwrap()
}
