//! The hub's HTTP API. The hf-hub crate either ignores the host's certificates (0.5) or adds over 100 crates (1.0).

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use crate::model::hub_id::{is_commit, is_plain_path};
use crate::util::{Failure, Outcome, Result, files, limits, notice, tls};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
const PATIENCE: Duration = Duration::from_secs(30);
/// A download fails if it takes longer than this allows, in bytes per second, and ten minutes more.
const SLOWEST: u64 = 100_000;

/// The files of a repository at one commit.
#[derive(Clone, Serialize, Deserialize)]
pub struct Listing {
    pub sha: String,
    pub siblings: Vec<Sibling>,
    /// Why the hub could not say whether a branch is still at this commit.
    #[serde(skip)]
    pub unreachable: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Sibling {
    pub rfilename: String,
}

pub struct RemoteFile {
    url: String,
    size: u64,
    /// The hub gives it only for large files.
    pub sha256: Option<String>,
}

pub struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

pub fn home() -> PathBuf {
    let caches =
        || variable("XDG_CACHE_HOME").map_or(dirs::home_dir().unwrap_or_default().join(".cache"), PathBuf::from);
    variable("HF_HOME").map_or_else(|| caches().join("huggingface"), PathBuf::from)
}

fn escape(part: &str) -> String {
    utf8_percent_encode(part, ESCAPED).to_string()
}

/// A hub that cannot be reached is `CouldNotRun`, and one that refuses is `Invalid`.
fn failed(error: ureq::Error) -> Failure {
    match error {
        ureq::Error::StatusCode(status @ (401 | 403 | 404)) => Failure::invalid(
            format!("the hub has no such model, revision or file, or it is private (HTTP {status})"),
            "check the id; for a private or gated model, set HF_TOKEN or run `hf auth login`",
        ),
        error => Failure::could_not_run(
            format!("cannot download from the hub: {error}"),
            "check the network and HF_ENDPOINT, or copy a filled cache to this host",
        ),
    }
}

impl Client {
    pub fn new() -> Self {
        let config = Agent::config_builder().tls_config(tls::config()).timeout_connect(Some(PATIENCE));
        // Large files are redirected to another host, which must not get the token.
        let agent = config.redirect_auth_headers(RedirectAuthHeaders::SameHost).build().into();
        let saved = || fs::read_to_string(variable("HF_TOKEN_PATH").map_or(home().join("token"), PathBuf::from)).ok();
        let token = variable("HF_TOKEN").or_else(saved).filter(|_| !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        Self { agent, endpoint: endpoint.trim_end_matches('/').to_owned(), token }
    }

    fn call(&self, request: RequestBuilder<WithoutBody>, redirects: u32, timeout: Duration) -> Result<Response<Body>> {
        let authorize = |request: RequestBuilder<_>, token: &String| {
            request.header("Authorization", format!("Bearer {}", token.trim()))
        };
        let request = self.token.iter().fold(request, authorize);
        request.config().max_redirects(redirects).timeout_global(Some(timeout)).build().call().map_err(failed)
    }

    pub fn list(&self, repository: &str, revision: &str) -> Result<Listing> {
        let url = format!("{}/api/models/{repository}/revision/{}", self.endpoint, escape(revision));
        let body = self.call(self.agent.get(url), 5, PATIENCE)?.into_body();
        let text = body.into_with_config().limit(limits::SETTINGS_FILE.most as u64).read_to_string().map_err(failed)?;
        let is_valid = |it: &Listing| {
            let is_as_pinned = !is_commit(revision) || it.sha == revision;
            is_commit(&it.sha) && is_as_pinned && it.siblings.iter().all(|file| is_plain_path(&file.rfilename))
        };
        let other =
            || Failure::could_not_run("the hub's reply is not a list of that revision's files", "check HF_ENDPOINT");
        serde_json::from_str(&text).ok().filter(is_valid).ok_or_else(other)
    }

    pub fn find(&self, repository: &str, commit: &str, file: &str) -> Result<RemoteFile> {
        let file = Vec::from_iter(file.split('/').map(escape)).join("/");
        let url = format!("{}/{repository}/resolve/{commit}/{file}", self.endpoint);
        let response = self.call(self.agent.head(&url), 0, 10 * PATIENCE)?;
        let first = |names: [&str; 2]| names.iter().find_map(|&name| response.headers().get(name)?.to_str().ok());
        let size = first(["x-linked-size", "content-length"]).and_then(|size| size.parse().ok()).unwrap_or(0);
        let tag = first(["x-linked-etag", "etag"]).map(|tag| tag.trim_matches('"').to_owned());
        Ok(RemoteFile { url, size, sha256: tag.filter(|tag| hex::decode(tag).is_ok_and(|bytes| bytes.len() == 32)) })
    }

    /// Nothing is left at `path` unless it is whole.
    pub fn download(&self, file: &RemoteFile, name: &str, path: &Path) -> Result<()> {
        let timeout = Duration::from_secs(600 + file.size / SLOWEST);
        let body = self.call(self.agent.get(&file.url), 5, timeout)?.into_body();
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left");
        let size = body.content_length().unwrap_or(file.size);
        let bar = ProgressBar::new(size).with_style(style.expect("the template is valid"));
        let bar = bar.with_message(crate::util::plain(name)).with_finish(ProgressFinish::AndClear);
        if bar.is_hidden() && file.sha256.is_some() {
            notice(format_args!("downloading {name} ({})", HumanBytes(size)));
        }
        let saved = files::write_with(path, |out| {
            let sha256 = files::copy_and_hash(bar.wrap_read(body.into_reader()), out)?;
            let is_whole = file.sha256.as_ref().is_none_or(|expected| *expected == sha256);
            is_whole.then_some(()).ok_or(io::Error::other("what arrived does not have the hub's SHA-256"))
        });
        let next = "check the network and the free space of the cache (HF_HOME), and run this again";
        saved.map_err(|failure| Failure::new(Outcome::CouldNotRun, format!("downloading {name}: {failure}"), next))
    }
}
