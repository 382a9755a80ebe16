//! `diff --config`: whether a host ran what its gate says, or overrode a key on its command line.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use crate::model;
use crate::model::{OpenOptions, StoredModel};
use crate::run::{Run, TargetKind};
use crate::settings::Assignments;
use crate::util::Failure;

/// A host may choose these where its gate does not.
const HOST_S_CHOICE: [&str; 5] = ["python", "threads", "jobs", "ort-lib", "backends"];

pub struct GateKeys {
    pub keys: Assignments,
    /// The config file's folder.
    pub folder: PathBuf,
    pub options: OpenOptions,
    /// The digest of the gate's model, if this machine has it. Hashing is slow, so it is done only when paths differ.
    pub digest: OnceCell<Option<String>>,
}

impl GateKeys {
    /// Stands for the URL, which is each host's own.
    pub const ANY_SERVER: &str = "a server";

    pub fn unmet_by(&self, run: &Run) -> Option<Failure> {
        let used = run.gate_keys.clone().unwrap_or_else(|| self.keys_of_older(run));
        let added = used.keys().filter(|key| !HOST_S_CHOICE.contains(&key.as_str()));
        let key = self.keys.keys().chain(added).find(|&key| match (self.keys.get(key), used.get(key)) {
            (Some(wanted), Some(found)) => wanted != found && !self.is_same_file(key, [wanted, found], run),
            _ => true,
        })?;
        let [wanted, found] =
            [&self.keys, &used].map(|keys| keys.get(key).map_or(format!("no {key}"), |it| format!("{key} = {it}")));
        let next = "run the check there without overriding it, or give that host a class with this key";
        Some(Failure::not_as_asked(format!("the gate has {wanted}, but this host ran with {found}"), next))
    }

    /// An absolute path may be inside the config file's folder on only one of the two machines.
    fn is_same_file(&self, key: &str, [wanted, found]: [&String; 2], run: &Run) -> bool {
        let (path, wanted) = (self.folder.join(wanted), Path::new(wanted));
        let digest = || StoredModel::open(&path, &self.options).ok()?.identify().ok()?.manifest_sha256;
        let has_same_files = || {
            self.digest.get_or_init(digest).as_ref().is_some_and(|it| Some(it) == run.package.manifest_sha256.as_ref())
        };
        path == Path::new(found)
            || (wanted.is_absolute() && wanted.ends_with(found))
            || (key == "model" && has_same_files())
    }

    /// Earlier releases saved no keys. Those that the run has no evidence of are taken to be the gate's.
    fn keys_of_older(&self, Run { runtime, package, .. }: &Run) -> Assignments {
        let mut keys = self.keys.clone();
        keys.retain(|key, _| key != "url" && key != "command" && !key.starts_with("provider-option."));
        match runtime.target {
            TargetKind::Url => _ = keys.insert("url".into(), Self::ANY_SERVER.into()),
            TargetKind::Command => _ = keys.insert("command".into(), runtime.address.clone().unwrap_or_default()),
            TargetKind::Local | TargetKind::Imported => {}
        }
        keys.extend(runtime.provider_options.iter().map(|(name, it)| (format!("provider-option.{name}"), it.clone())));
        for (key, value) in &mut keys {
            let setting = runtime.settings.get(&key.trim_start_matches("set.").replace('-', "_"));
            let is_named = key == "model" && value != "." && !package.path.is_empty();
            let other_model = is_named && package.path != model::model_name(&self.folder.join(&*value));
            setting.or(other_model.then_some(&package.path)).inspect(|found| value.clone_from(found));
        }
        keys
    }
}
