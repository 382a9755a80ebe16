//! The PyTorch engine: a worker that is written in Python, and that the user's own Python runs.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

macro_rules! sources {
    ($($name:literal),+) => { [$(($name, include_str!($name))),+] };
}

const SOURCES: [(&str, &str); 7] = sources![
    "worker.py",
    "worker_protocol.py",
    "torch_device.py",
    "torch_loading.py",
    "torch_passes.py",
    "torch_runner.py",
    "torch_watch.py"
];

/// Python puts a script's folder first on its path, so nothing is imported from the current one.
pub fn command(python: &Path, scratch: &Path) -> io::Result<Command> {
    SOURCES.iter().try_for_each(|(name, source)| fs::write(scratch.join(name), source))?;
    let mut command = Command::new(python);
    command.arg(scratch.join("worker.py")).arg(scratch);
    Ok(command)
}

/// `named` is the value of `--python`.
pub fn python(named: Option<&Path>) -> PathBuf {
    let mut of_environments = super::library::environments().map(|prefix| prefix.join("bin/python"));
    named.map(Path::to_owned).or_else(|| of_environments.find(|it| it.exists())).unwrap_or("python3".into())
}
