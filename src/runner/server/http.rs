//! A JSON-over-HTTP client, with a bearer token, a timeout, and retries while the server is busy.

use std::thread;
use std::time::{Duration, Instant};

use percent_encoding::percent_decode_str;
use serde_json::Value;
use ureq::http;
use ureq::http::Uri;

use super::tracked::Tracked;
use crate::runner::options::PathChoice;
use crate::runner::session::parse_reply;
use crate::settings::Api;
use crate::util::{Failure, ProblemKind, Result, limits, shorten, tls};

const REFUSALS: [u16; 3] = [400, 413, 422];
const BUSY: [u16; 3] = [429, 503, 529];
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const JSON_LENGTH: &str = "Inference-Header-Content-Length";

struct Response {
    status: u16,
    body: String,
    /// The raw tensors that follow the JSON, in the Open Inference Protocol's binary form.
    arrays: Vec<u8>,
    retry_after: Option<Duration>,
}

#[derive(Clone, Copy)]
enum Body<'a> {
    Json(&'a str),
    /// JSON for an inference, and any raw tensors to follow it.
    Inference(&'a str, Option<&'a [u8]>),
}

/// Why a request got no answer.
pub enum Stop {
    Refused(String),
    /// The server replied, but not with a valid answer.
    Fault(String),
    Failed(Failure),
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

pub type HttpResult<T> = std::result::Result<T, Stop>;

#[derive(Clone)]
pub struct Http<'a> {
    pub server: &'a Server,
    agent: ureq::Agent,
    timeout: Duration,
}

impl<'a> Http<'a> {
    pub fn new(server: &'a Server, timeout: Duration) -> Self {
        // No redirects and no proxy, so that the token and the requests go only to the given host. No keep-alive
        // either, because reusing a connection that the server has just closed would fail a healthy run.
        let config = ureq::Agent::config_builder().max_redirects(0).proxy(None).max_idle_connections(0);
        let agent =
            config.http_status_as_error(false).timeout_global(Some(timeout)).tls_config(tls::config()).build().into();
        Self { server, agent, timeout }
    }

    /// Waits until the server accepts connections and no longer reports that it is loading.
    pub fn wait_until_ready(&self, longest: Duration) -> Result<()> {
        self.wait_for("/health", |status| !BUSY.contains(&status), longest)
    }

    pub fn wait_for(&self, route: &str, is_ready: fn(u16) -> bool, longest: Duration) -> Result<()> {
        let began = Instant::now();
        loop {
            let left = longest.saturating_sub(began.elapsed()).max(SHORTEST_PAUSE);
            let why = match self.exchange(route, None, left) {
                Ok(response) if is_ready(response.status) => return Ok(()),
                Ok(response) => format!("HTTP {}: {}", response.status, self.excerpt(&response.body)),
                Err(failure) => failure.message,
            };
            if began.elapsed() >= longest {
                let message = format!("the server was not ready after {} s", longest.as_secs_f64());
                return Err(Failure::could_not_run(message, "check its log, or raise --wait").with_detail(&why));
            }
            thread::sleep(SHORTEST_PAUSE);
        }
    }

    /// GETs `route`. Returns null if the server has no such endpoint.
    pub fn page(&self, route: &str) -> Result<Value> {
        let response = self.with_retries(route, None)?;
        match response.status {
            200 => Ok(parse_reply(response.body.as_bytes()).unwrap_or_default()),
            401 => Err(self.unexpected(&response, "GET", route)),
            _ => Ok(Value::Null),
        }
    }

    pub fn post(&self, route: &str, body: &Value) -> HttpResult<Value> {
        self.post_text(route, &body.to_string())
    }

    pub fn post_text(&self, route: &str, body: &str) -> HttpResult<Value> {
        Ok(self.post_body(route, Body::Json(body))?.0)
    }

    /// Returns the reply's JSON, and the raw tensors after it.
    pub fn post_arrays(&self, route: &str, body: &Value, arrays: Option<&[u8]>) -> HttpResult<(Value, Vec<u8>)> {
        self.post_body(route, Body::Inference(&body.to_string(), arrays))
    }

    fn post_body(&self, route: &str, body: Body) -> HttpResult<(Value, Vec<u8>)> {
        let response = self.with_retries(route, Some(body))?;
        match response.status {
            200 => Ok((parse_reply(response.body.as_bytes()).unwrap_or(Value::String(response.body)), response.arrays)),
            status if REFUSALS.contains(&status) => {
                Err(Stop::Refused(format!("HTTP {status}: {}", self.excerpt(&response.body))))
            }
            _ => Err(self.unexpected(&response, "POST", route).into()),
        }
    }

    /// `None` if the server has no such route.
    pub fn post_if_offered(&self, route: &str, body: &Value) -> HttpResult<Option<Value>> {
        match self.post(route, body) {
            Err(Stop::Failed(Failure { kind: ProblemKind::NoRoute, .. })) => Ok(None),
            reply => reply.map(Some),
        }
    }

    /// The error for a reply that does not match the API's schema.
    pub fn malformed(&self, message: &str, reply: &Value) -> Stop {
        let text = reply.as_str().map_or_else(|| reply.to_string(), str::to_owned);
        let next = "check that the URL points to a server with this API, and see its log";
        Failure::could_not_run(format!("the server's reply {message}"), next).with_detail(&self.excerpt(&text)).into()
    }

    fn unexpected(&self, Response { status, body, .. }: &Response, method: &str, route: &str) -> Failure {
        let next = match status {
            401 | 403 if self.server.token.is_some() => "the server rejected the token: check its value",
            401 | 403 => "put its token in DRIFTGATE_TOKEN, or name the variable with --token-env",
            404 => "check the URL and --model",
            300..=399 => "redirects are not followed: give the final URL",
            501 => "start the server with the flag that enables this task",
            _ => "see the server's log",
        };
        let message = format!("the server returned HTTP {status} for {method} {}{route}", self.server.base);
        let failure = Failure::could_not_run(message, next).with_detail(&self.excerpt(body));
        if [404, 405].contains(status) { failure.of_kind(ProblemKind::NoRoute) } else { failure }
    }

    /// The device that the server reports. Unless it is `needed`, missing or hanging endpoints do not stop the run.
    pub fn claimed_device(&self, needed: bool) -> Result<Option<String>> {
        for route in ["/health", "/healthz", "/v1/models"] {
            let short_timeout = self.timeout.min(Duration::from_secs(2));
            let response =
                if needed { self.with_retries(route, None) } else { self.exchange(route, None, short_timeout) };
            let page = match response {
                Ok(response) if response.status == 200 => parse_reply(response.body.as_bytes()).unwrap_or_default(),
                Ok(_) => continue,
                Err(failure) => return if needed { Err(failure) } else { Ok(None) },
            };
            let models = page["data"].as_array().or(page["models"].as_array()).map_or(&[][..], Vec::as_slice);
            let ours = |entry: &&Value| {
                models.len() == 1
                    || self.server.model.as_ref().is_some_and(|id| entry["id"] == *id || entry["name"] == *id)
            };
            let entry = models.iter().find(ours).unwrap_or(&page);
            if let Some(device) = entry["device"].as_str().or(entry["conformance"]["device"].as_str()) {
                return Ok(Some(self.without_token(device)));
            }
        }
        Ok(None)
    }

    /// A server may echo the token.
    pub fn without_token(&self, text: &str) -> String {
        self.server.token.as_ref().map_or(text.to_owned(), |token| text.replace(token, "(token)"))
    }

    fn exchange(&self, route: &str, body: Option<Body>, timeout: Duration) -> Result<Response> {
        let url = format!("{}{route}", self.server.base);
        let send = || -> std::result::Result<Response, ureq::Error> {
            let mut request = http::Request::builder().uri(&url).header("Accept", "application/json");
            if let Some(token) = &self.server.token {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            let mut response = match body {
                Some(Body::Inference(json, Some(arrays))) => {
                    let request = request.method("POST").header("Content-Type", "application/octet-stream");
                    self.agent.run(request.header(JSON_LENGTH, json.len()).body([json.as_bytes(), arrays].concat())?)?
                }
                Some(Body::Json(json) | Body::Inference(json, None)) => {
                    self.agent.run(request.method("POST").header("Content-Type", "application/json").body(json)?)?
                }
                None => self
                    .agent
                    .run(self.agent.configure_request(request.body(())?).timeout_global(Some(timeout)).build())?,
            };
            let retry_after = response.headers().get("Retry-After").and_then(|value| retry_after(value.to_str().ok()?));
            let json_length = response.headers().get(JSON_LENGTH).and_then(|value| value.to_str().ok()?.parse().ok());
            let limit = if let Some(Body::Inference(..)) = body { limits::ARRAY_REPLY } else { limits::LINE };
            let mut json = response.body_mut().with_config().limit(limit.most as u64).read_to_vec()?;
            let arrays = json.split_off(json_length.unwrap_or(usize::MAX).min(json.len()));
            let body = String::from_utf8_lossy(&json).into_owned();
            Ok(Response { status: response.status().as_u16(), body, arrays, retry_after })
        };
        let failure = |what: String, next| Failure::could_not_run(format!("the server at {url} {what}"), next);
        send().map_err(|error| match error {
            ureq::Error::Timeout(_) => {
                let next = "check the server; raise --timeout if it is only slow";
                failure(format!("timed out after {} s", timeout.as_secs_f64()), next).of_kind(ProblemKind::Timeout)
            }
            ureq::Error::BodyExceedsLimit(most) => {
                failure(format!("sent a reply of over {most} bytes"), "check that the URL is the model's server")
            }
            other => failure(
                format!("is unreachable or dropped the connection: {other}"),
                "check that it is running, and see its log",
            ),
        })
    }

    /// Retries while the server is loading or busy, until the timeout.
    fn with_retries(&self, route: &str, body: Option<Body>) -> Result<Response> {
        let (began, mut backoff) = (Instant::now(), SHORTEST_PAUSE);
        loop {
            let response = self.exchange(route, body, self.timeout)?;
            if !BUSY.contains(&response.status) {
                return Ok(response);
            }
            let pause = response.retry_after.unwrap_or(backoff).max(SHORTEST_PAUSE);
            if pause > self.timeout.saturating_sub(began.elapsed()) {
                let (status, limit) = (response.status, self.timeout.as_secs_f64());
                let message = format!(
                    "the server still returns HTTP {status} and would not be ready within the {limit} s timeout"
                );
                let next = "wait until it is ready, lower --jobs, or raise --timeout";
                return Err(Failure::could_not_run(message, next).with_detail(&self.excerpt(&response.body)));
            }
            thread::sleep(pause);
            backoff = (backoff * 2).min(Duration::from_secs(5));
        }
    }

    fn excerpt(&self, body: &str) -> String {
        shorten(self.without_token(body).trim(), 300)
    }
}

/// A `Retry-After` header holds either seconds or a date.
fn retry_after(value: &str) -> Option<Duration> {
    let date = jiff::fmt::rfc2822::parse(value).ok();
    let until_date = date.map(|date| date.timestamp().duration_since(jiff::Timestamp::now()).as_secs_f64().max(0.0));
    Duration::try_from_secs_f64(value.trim().parse().ok().or(until_date)?).ok()
}

#[derive(Clone, Default)]
pub struct Server {
    /// The URL without an API route.
    pub(super) base: String,
    pub(super) token: Option<String>,
    /// Detected from the server's replies if `None`.
    pub api: Option<Api>,
    pub model: Option<String>,
    pub jobs: usize,
    pub wait: Option<Duration>,
    /// The maximum number of token positions to check per text, for APIs that need one request per position.
    pub positions: Tracked<usize>,
    pub max_length: Tracked<usize>,
    pub normalize: Tracked<bool>,
    /// For `--invariance`: enable the server's prompt cache, and warm it first.
    pub warm: bool,
    pub paths: PathChoice,
}

impl Server {
    pub fn at(url: &str, token: Option<String>) -> Result<Self> {
        let uri = url.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        // The URL appears in every report, so it must not contain a secret.
        if uri.is_none_or(|uri| uri.query().is_some() || uri.authority().is_none_or(|host| host.as_str().contains('@')))
        {
            let message = "--url must be http(s)://HOST[:PORT][/PATH], with no password or query";
            return Err(Failure::usage(message, "put a token in DRIFTGATE_TOKEN"));
        }
        let url = url.trim_end_matches('/');
        if let Some((base, model)) = url.split_once("/v2/models/") {
            let model =
                percent_decode_str(model.strip_suffix("/infer").unwrap_or(model)).decode_utf8_lossy().into_owned();
            return Ok(Self { base: base.to_owned(), token, model: Some(model), ..Self::default() });
        }
        let base = ["/v1/systemone", "/v1/embeddings", "/v1/chat/completions", "/v1/completions", "/v1"]
            .iter()
            .find_map(|route| url.strip_suffix(route));
        Ok(Self { base: base.unwrap_or(url).to_owned(), token, ..Self::default() })
    }
}
