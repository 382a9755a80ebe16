//! What the caller says of a server.

use std::time::Duration;

use ureq::http::Uri;

use crate::settings::Api;
use crate::util::{Failure, Result};

#[derive(Clone, Default)]
pub struct Server {
    /// Without any route.
    pub(super) base: String,
    pub(super) token: Option<String>,
    /// Told from the server's own answers, unless it is given.
    pub api: Option<Api>,
    pub model: Option<String>,
    pub jobs: usize,
    pub wait: Option<Duration>,
    /// The most positions of one text to ask, where each takes a request.
    pub positions: usize,
    pub max_length: Option<usize>,
    pub normalize: Option<bool>,
    /// For `--invariance`: let it use its prompt cache, and fill that first.
    pub warm: bool,
}

impl Server {
    pub fn at(url: &str, token: Option<String>) -> Result<Self> {
        let uri = url.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        // The URL is written into every report, so it must hold no secret.
        if uri.is_none_or(|uri| uri.query().is_some() || uri.authority().is_none_or(|host| host.as_str().contains('@')))
        {
            return Err(Failure::usage(
                "--url must be http(s)://HOST[:PORT][/PATH], with no password or query",
                "put a token in DRIFTGATE_TOKEN",
            ));
        }
        let url = url.trim_end_matches('/');
        let base = ["/v1/systemone", "/v1/embeddings", "/v1"].iter().find_map(|route| url.strip_suffix(route));
        Ok(Self { base: base.unwrap_or(url).to_owned(), token, ..Self::default() })
    }
}
