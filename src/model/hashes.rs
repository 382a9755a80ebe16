//! Verifying a package's file, and saying why one does not match.

use std::fs;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::util::{Failure, Result, files, limits};

/// A pipe would hang a reader, and a pointer would get a parser's error that hides the cause.
pub fn check_present(path: &Path) -> Result<()> {
    let unreadable = |error| files::unreadable(path, &error);
    if !fs::metadata(path).map_err(unreadable)?.is_file() {
        return Err(Failure::invalid(format!("{} is not a file", path.display()), "download the package again"));
    }
    let mut start = Vec::new();
    File::open(path).and_then(|file| file.take(1024).read_to_end(&mut start)).map_err(unreadable)?;
    files::refuse_lfs_pointer(path, &start)
}

pub fn verify(path: &Path, stated: Option<&str>) -> Result<()> {
    let name = path.display();
    let stated = stated.ok_or_else(|| {
        Failure::invalid(
            format!("{name} has no sha256 in the manifest"),
            "add its sha256; --no-hashes runs it unverified",
        )
    })?;
    let actual = files::sha256_of_file(path)?;
    if actual.eq_ignore_ascii_case(stated) {
        return Ok(());
    }
    let size = fs::metadata(path).map_or(0, |metadata| metadata.len());
    let text = (size <= limits::TOKENIZER_FILE.most as u64).then(|| fs::read_to_string(path).ok()).flatten();
    let unix = text.map(|text| text.replace("\r\n", "\n"));
    if unix.is_some_and(|unix| {
        [files::sha256(unix.replace('\n', "\r\n")), files::sha256(unix)].iter().any(|hash| hash == stated)
    }) {
        return Err(Failure::invalid(
            format!(
                "{name} does not match its sha256 because its line ends were converted (CRLF and LF), as git's autocrlf does"
            ),
            "put `* -text` in the package's .gitattributes, and check it out again",
        ));
    }
    Err(Failure::invalid(
        format!(
            "{name} ({size} bytes) does not match its sha256: it is half-downloaded or was changed (stated {stated}, found {actual})"
        ),
        "download the file again; if you changed it on purpose, put the new sha256 in the manifest",
    ))
}
