//! Replaces several files together, or none of them.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use tempfile::TempPath;

use super::files::{self, unwritable};
use super::{Failure, Result};

/// A file's new contents, complete on disk under a temporary name. Dropping it changes nothing.
pub struct Draft {
    path: PathBuf,
    /// `None` for a stream, which has already been written.
    file: Option<TempPath>,
    may_replace: bool,
}

pub fn already_exists(path: &Path) -> Failure {
    Failure::usage(format!("{} already exists", path.display()), "pass --force to replace it")
}

impl Draft {
    pub fn new(path: &Path, may_replace: bool, fill: impl files::Fill) -> Result<Self> {
        let draft = |file| Self { path: path.to_owned(), file, may_replace };
        if files::is_stream(path) {
            return files::write_with(path, fill).map(|()| draft(None));
        }
        let write = || -> io::Result<TempPath> {
            let folder = files::make_folder_for(&files::link_target(path))?;
            let mut file =
                tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o666)).tempfile_in(folder)?;
            if let Ok(old) = fs::metadata(path) {
                file.as_file().set_permissions(old.permissions())?;
            }
            files::buffered(file.as_file_mut(), fill)?;
            file.as_file().sync_all()?;
            Ok(file.into_temp_path())
        };
        write().map(|file| draft(Some(file))).map_err(|error| unwritable(path, &error))
    }

    fn install(self) -> Result<Option<Undo>> {
        let (Some(file), target) = (self.file, files::link_target(&self.path)) else { return Ok(None) };
        let existed = target.exists();
        let link = tempfile::Builder::new().make_in(file.with_file_name(""), |name| fs::hard_link(&target, name));
        let installed = if self.may_replace { file.persist(&target) } else { file.persist_noclobber(&target) };
        installed.map_err(|failed| match failed.error.kind() {
            io::ErrorKind::AlreadyExists => already_exists(&self.path),
            _ => unwritable(&self.path, &failed.error),
        })?;
        Ok(match link {
            Ok(old) => Some(Undo::Restore(old.into_temp_path(), target)),
            Err(_) if existed => None,
            Err(_) => Some(Undo::Remove(target)),
        })
    }
}

enum Undo {
    /// A hard link to the old contents, which needs no free space.
    Restore(TempPath, PathBuf),
    Remove(PathBuf),
}

/// Only renames are left to do, so a full disk has already shown. If a rename fails, the earlier ones are undone.
pub fn install_all(drafts: Vec<Draft>) -> Result<()> {
    let mut undo = Vec::new();
    let installed = drafts.into_iter().try_for_each(|draft| draft.install().map(|step| undo.extend(step)));
    for step in undo.into_iter().filter(|_| installed.is_err()) {
        match step {
            Undo::Restore(old, target) => _ = old.persist(target),
            Undo::Remove(target) => _ = fs::remove_file(target),
        }
    }
    installed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_cannot_be_installed_undoes_the_others() {
        let folder = tempfile::tempdir().unwrap();
        let [old, new, taken] = ["old", "new", "taken"].map(|name| folder.path().join(name));
        fs::write(&old, "before").unwrap();
        let draft = |path, may_replace| Draft::new(path, may_replace, files::text("after")).unwrap();
        let drafts = vec![draft(&old, true), draft(&new, false), draft(&taken, false)];
        fs::write(&taken, "another process's").unwrap();
        assert_eq!(install_all(drafts), Err(already_exists(&taken)));
        assert_eq!(fs::read_to_string(&old).unwrap(), "before");
        assert_eq!(files::entries(folder.path()).unwrap(), [old, taken]);
    }
}
