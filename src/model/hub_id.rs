//! `hf:OWNER/NAME[@REVISION][/FILE]`.

use std::fmt;
use std::path::Path;

use percent_encoding::percent_decode_str;

use crate::util::{Failure, Result};

const PREFIX: &str = "hf:";

#[derive(Clone, Debug, PartialEq)]
pub struct HubId {
    pub repository: String,
    pub revision: Option<String>,
    /// A file or a folder in the repository. Empty for its root.
    pub file: String,
}

pub fn is_hub_id(path: &Path) -> bool {
    path.to_str().is_some_and(|text| text.starts_with(PREFIX))
}

/// Whether this stays inside the folder that it is joined to.
pub fn is_plain_path(path: &str) -> bool {
    path.split('/').all(|part| !["", ".", ".."].contains(&part))
}

pub fn is_commit(revision: &str) -> bool {
    hex::decode(revision).is_ok_and(|bytes| bytes.len() == 20)
}

impl HubId {
    /// `None` for a local path.
    pub fn of(path: &Path) -> Option<Result<Self>> {
        let text = path.to_str()?.strip_prefix(PREFIX)?;
        let next = "write it as hf:OWNER/NAME, with an optional @REVISION and then an optional /FILE";
        Some(Self::parse(text).ok_or_else(|| Failure::usage(format!("{PREFIX}{text} is not a hub id"), next)))
    }

    fn parse(text: &str) -> Option<Self> {
        let mut parts = text.trim_matches('/').splitn(3, '/');
        let (owner, name, file) = (parts.next()?, parts.next()?, parts.next().unwrap_or_default());
        let (name, revision) = name.split_once('@').map_or((name, None), |(name, revision)| (name, Some(revision)));
        let revision = revision.map(|it| percent_decode_str(it).decode_utf8_lossy().into_owned());
        let repository = format!("{owner}/{name}");
        let is_valid = repository.chars().all(|it| it.is_ascii_alphanumeric() || "/._-".contains(it))
            && [&*repository].into_iter().chain(revision.as_deref()).all(is_plain_path)
            && (file.is_empty() || is_plain_path(file));
        is_valid.then(|| Self { repository, revision, file: file.to_owned() })
    }

    pub fn name(&self) -> &str {
        self.repository.rsplit('/').next().unwrap_or_default()
    }

    pub fn with_file(&self, file: &str) -> Self {
        Self { file: file.to_owned(), ..self.clone() }
    }
}

impl fmt::Display for HubId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{PREFIX}{}", self.repository)?;
        self.revision.iter().try_for_each(|revision| write!(f, "@{}", revision.replace('/', "%2F")))?;
        if self.file.is_empty() { Ok(()) } else { write!(f, "/{}", self.file) }
    }
}

#[cfg(test)]
mod tests {
    use super::HubId;

    #[test]
    fn an_id_reads_back_as_it_is_written() {
        for text in ["a/b", "a/b@v1.0", "a/b/onnx/model.onnx", "a/b@refs%2Fpr%2F1/q4@2.gguf"] {
            assert_eq!(HubId::parse(text).unwrap().to_string(), format!("hf:{text}"));
        }
        assert_eq!(HubId::parse("a/b@refs%2Fpr%2F1").unwrap().revision.unwrap(), "refs/pr/1");
    }

    #[test]
    fn no_id_leads_out_of_the_cache() {
        for text in ["gpt2", "../b", "a/..", "a/b@", "a/b@..%2Fx", "a/b/../../x", "a/b?x=1", "a b/c"] {
            assert_eq!(HubId::parse(text), None, "{text}");
        }
    }
}
