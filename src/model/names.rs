//! What a path is, by the names of the files.

use std::path::{Path, PathBuf};

use super::openjevx;

const MANIFEST_NAMES: [&str; 2] = ["noulxp.json", "odxp.json"];
const ARCHIVES: [&str; 9] = ["tar", "tgz", "gz", "zip", "zst", "xz", "bz2", "7z", "rar"];

pub fn manifest_in(folder: &Path) -> Option<PathBuf> {
    let present = |name: &str| Some(folder.join(name)).filter(|path| path.symlink_metadata().is_ok());
    MANIFEST_NAMES
        .into_iter()
        .find_map(present)
        .or_else(|| present(openjevx::GRAPH).map(|_| folder.join(openjevx::CONFIG)))
}

/// Whether `path` names a package and not a file of cases.
pub fn is_package(path: &Path) -> bool {
    if path.is_dir() { manifest_in(path).is_some() } else { MANIFEST_NAMES.iter().any(|name| path.ends_with(name)) }
}

/// The name of a package's folder, however the package was named.
pub fn folder_name(path: &Path) -> String {
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let folder = if absolute.is_file() { absolute.parent().unwrap_or(&absolute) } else { &absolute };
    folder.file_name().map_or_else(|| "package".to_owned(), |name| name.to_string_lossy().into_owned())
}

pub fn is_archive(path: &Path) -> bool {
    path.extension().is_some_and(|extension| ARCHIVES.iter().any(|known| extension.eq_ignore_ascii_case(known)))
}
