//! `--url`: one tolerant client for every `POST /v1/systemone` server.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use rayon::prelude::*;
use serde_json::Value;
use ureq::http::{self, Uri};
use ureq::tls::{RootCerts, TlsConfig};

use crate::case::{Case, Request};
use crate::failure::{Failure, Result};
use crate::limits;
use crate::run::{CaseResult, Run, TargetKind};
use crate::settings::Device;
use crate::target::answering::{Answering, check_claim, parse_reply};
use crate::target::progress::Progress;
use crate::task::Reply;
use crate::task::decision::{has_error_and_answers, read_reply};
use crate::text::shorten;

const ROUTE: &str = "/v1/systemone";
const REFUSALS: [u16; 3] = [400, 413, 422];
const BUSY: [u16; 3] = [429, 503, 529];
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
/// Requests between two updates of the progress bar, for each job.
const STRIDE: usize = 4;

#[derive(Clone)]
pub struct Server {
    /// Without the route.
    base: String,
    pub model: Option<String>,
    pub jobs: usize,
    token: Option<String>,
}

impl Server {
    pub fn new(url: &str, model: Option<String>, jobs: usize, token: Option<String>) -> Result<Self> {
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
        let base = url.strip_suffix(ROUTE).or(url.strip_suffix("/v1")).unwrap_or(url).to_owned();
        Ok(Self { base, model, jobs, token })
    }

    fn body(&self, request: &Request) -> String {
        let Some(model) = &self.model else { return request.text().to_owned() };
        let (model, mut members) =
            (serde_json::value::to_raw_value(model).expect("a string is JSON"), request.members());
        members.insert("model".into(), &model);
        serde_json::to_string(&members).expect("its members are JSON")
    }
}

struct Response {
    status: u16,
    body: String,
    retry_after: Option<Duration>,
}

pub struct Client<'a> {
    server: &'a Server,
    agent: ureq::Agent,
    timeout: Duration,
    jobs: rayon::ThreadPool,
}

impl<'a> Client<'a> {
    pub fn start(server: &'a Server, device: Option<&Device>, timeout: Duration, run: &mut Run) -> Result<Self> {
        run.runtime.target = TargetKind::Url;
        run.runtime.backend = "server".into();
        run.runtime.address = Some(format!("{}{ROUTE}", server.base));
        // ring builds in seconds; the provider that rustls prefers needs a second C library.
        #[allow(deprecated)]
        let crypto = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(crypto)
            .build();
        // No redirect and no proxy: the token goes to the named host alone, and so do the questions.
        // No kept connection either, since one that the server has just closed would fail a sound run.
        let config = ureq::Agent::config_builder().max_redirects(0).proxy(None).max_idle_connections(0);
        let agent = config.http_status_as_error(false).timeout_global(Some(timeout)).tls_config(tls).build().into();
        let jobs = rayon::ThreadPoolBuilder::new().num_threads(server.jobs).build().map_err(anyhow::Error::from)?;
        let client = Self { server, agent, timeout, jobs };
        let claim = client.claimed_device(device.is_some())?;
        run.runtime.device = claim.clone().unwrap_or_default();
        check_claim(device, claim.as_deref(), "the server")?;
        Ok(client)
    }

    /// Where the claim is not `needed`, a server that has no such routes, or hangs on them, is still asked its cases.
    fn claimed_device(&self, needed: bool) -> Result<Option<String>> {
        for route in ["/health", "/healthz", "/v1/models"] {
            let response = if needed {
                self.patiently(route, None)
            } else {
                self.exchange(route, None, self.timeout.min(Duration::from_secs(2)))
            };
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
    fn without_token(&self, text: &str) -> String {
        self.server.token.as_ref().map_or(text.to_owned(), |token| text.replace(token, "(token)"))
    }

    fn exchange(&self, route: &str, body: Option<&str>, timeout: Duration) -> Result<Response> {
        let url = format!("{}{route}", self.server.base);
        let send = || -> std::result::Result<Response, ureq::Error> {
            let mut request = http::Request::builder().uri(&url).header("Accept", "application/json");
            if let Some(token) = &self.server.token {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            let mut response = match body {
                Some(body) => {
                    self.agent.run(request.method("POST").header("Content-Type", "application/json").body(body)?)?
                }
                None => self
                    .agent
                    .run(self.agent.configure_request(request.body(())?).timeout_global(Some(timeout)).build())?,
            };
            let retry_after = response.headers().get("Retry-After").and_then(|value| retry_after(value.to_str().ok()?));
            let body = response.body_mut().with_config().limit(limits::LINE.most as u64).read_to_vec()?;
            Ok(Response {
                status: response.status().as_u16(),
                body: String::from_utf8_lossy(&body).into_owned(),
                retry_after,
            })
        };
        send().map_err(|error| match error {
            ureq::Error::Timeout(_) => Failure::could_not_run(
                format!("the server at {url} timed out after {} s", timeout.as_secs_f64()),
                "check the server; raise --timeout if it is only slow",
            ),
            ureq::Error::BodyExceedsLimit(most) => Failure::could_not_run(
                format!("the server at {url} floods its reply: over {most} bytes"),
                "check that the URL names a /v1/systemone server",
            ),
            other => Failure::could_not_run(
                format!("the server at {url} is unreachable or dropped the connection: {other}"),
                "check that it is running, and read its log",
            ),
        })
    }

    /// Waits out a server that is loading or busy, for as long as the time-out allows.
    fn patiently(&self, route: &str, body: Option<&str>) -> Result<Response> {
        let (began, mut backoff) = (Instant::now(), SHORTEST_PAUSE);
        loop {
            let response = self.exchange(route, body, self.timeout)?;
            if !BUSY.contains(&response.status) {
                return Ok(response);
            }
            let pause = response.retry_after.unwrap_or(backoff).max(SHORTEST_PAUSE);
            if pause > self.timeout.saturating_sub(began.elapsed()) {
                let message = format!(
                    "the server still answers {}, and would not be ready within the time-out of {} s",
                    response.status,
                    self.timeout.as_secs_f64()
                );
                return Err(Failure::could_not_run(
                    message,
                    "wait until it is ready, lower --jobs, or raise --timeout",
                )
                .with_detail(&self.excerpt(&response.body)));
            }
            thread::sleep(pause);
            backoff = (backoff * 2).min(Duration::from_secs(5));
        }
    }

    fn excerpt(&self, body: &str) -> String {
        shorten(self.without_token(body).trim(), 300)
    }

    fn ask(&self, case: &Case) -> Result<Reply> {
        let Response { status, body, .. } = self.patiently(ROUTE, Some(&self.server.body(&case.request)))?;
        let failure =
            |message: String, next: &str| Failure::could_not_run(message, next).with_detail(&self.excerpt(&body));
        let next = match status {
            200 => {
                let reply = parse_reply(body.as_bytes());
                if reply.as_ref().is_some_and(has_error_and_answers) {
                    return Err(failure(
                        "the server's reply has both an error and answers".into(),
                        "read the server's log",
                    ));
                }
                return reply.and_then(|reply| read_reply(&case.request, &reply)).ok_or_else(|| {
                    failure(
                        "the server's reply is not JSON with \"answers\"".into(),
                        "check that the URL names a /v1/systemone server",
                    )
                });
            }
            _ if REFUSALS.contains(&status) => {
                return Ok(Reply::Refusal(format!("HTTP {status}: {}", self.excerpt(&body))));
            }
            401 | 403 if self.server.token.is_some() => "it did not accept the token: check its value",
            401 | 403 => "put its token in DRIFTGATE_TOKEN, or name the variable with --token-env",
            404 => "check the URL and --model",
            300..=399 => "redirects are not followed: give the final URL",
            _ => "read the server's log",
        };
        Err(failure(format!("the server answered HTTP {status} to POST {}{ROUTE}", self.server.base), next))
    }
}

/// Seconds, or a date.
fn retry_after(value: &str) -> Option<Duration> {
    let date = || {
        jiff::fmt::rfc2822::parse(value)
            .ok()
            .map(|date| date.timestamp().duration_since(jiff::Timestamp::now()).as_secs_f64().max(0.0))
    };
    Duration::try_from_secs_f64(value.trim().parse().ok().or_else(date)?).ok()
}

impl Answering for Client<'_> {
    fn answer(&mut self, cases: &[Case], run: &mut Run, progress: &Progress) -> Result<()> {
        for stride in cases.chunks(self.server.jobs * STRIDE) {
            let ask = |case| {
                self.ask(case)
                    .map(|reply| CaseResult::new(case, reply))
                    .map_err(|failure| failure.at(format_args!("case '{}'", case.id)))
            };
            let results: Vec<_> =
                self.jobs.install(|| stride.par_iter().with_max_len(1).map(ask).collect::<Result<_>>())?;
            run.results.extend(results);
            progress.reach(run.results.len() as f64);
        }
        Ok(())
    }
}
