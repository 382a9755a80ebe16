//! Taking the requests' text out of a run, so that it still compares with any other, and putting it back.

use std::collections::HashMap;

use super::hidden_tokens::Way;
use super::imports::payload_sha256;
use super::{Run, hidden_tokens};
use crate::task::Values;
use crate::task::case::{Case, Kind, Outline, Request};
use crate::util::files;

/// What stands for a choice's option name, which is request text too.
pub fn hidden_name(request_sha256: &str, name: &str) -> String {
    format!("#{}", &files::sha256(format!("{request_sha256}{name}"))[..12])
}

impl Run {
    pub fn redact(&mut self) {
        if let Some(error) = &mut self.error {
            error.detail = None;
        }
        self.runtime.log = None;
        if std::mem::replace(&mut self.redacted, true) {
            return;
        }
        self.vocabulary.clear();
        for result in &mut self.results {
            let request = result.request.take();
            // Another program's refusal may quote the request.
            result.refusal = result.refusal.take().map(|_| "(redacted)".to_owned());
            // Another task's labels are the model's own, and no text of the request.
            if !self.task.has_questions() {
                request.iter().for_each(|request| hidden_tokens::convert(result, request, Way::Hide));
                continue;
            }
            for answer in result.answers.values_mut() {
                if let Values::Distribution(Kind::Choice, options) = &mut answer.values {
                    *options =
                        options.drain(..).map(|(name, p)| (hidden_name(&result.request_sha256, &name), p)).collect();
                }
            }
        }
    }

    /// Gives results that were saved without their requests those of `cases`, where id and hash agree.
    pub fn adopt_requests(&mut self, cases: impl IntoIterator<Item = Case>) {
        let mut by_id: HashMap<String, Request> = cases.into_iter().map(|case| (case.id, case.request)).collect();
        for result in self.results.iter_mut().filter(|result| result.request.is_none()) {
            let hash = result.request_sha256.clone();
            let matches = |request: &Request| request.sha256() == hash || payload_sha256(request) == hash;
            let Some(request) = by_id.remove(&result.id).filter(matches) else { continue };
            if self.redacted && !self.task.has_questions() {
                hidden_tokens::convert(result, &request, Way::Reveal);
            }
            for (id, outline) in request.outline() {
                let values = result.answers.get_mut(&id).map(|answer| &mut answer.values);
                let (Some(Values::Distribution(_, options)), Some(Outline { keys, .. })) = (values, outline) else {
                    continue;
                };
                let find = |key: &String| options.get(key).or_else(|| options.get(&hidden_name(&hash, key))).copied();
                let named = keys.iter().map(|key| Some((key.clone(), find(key)?))).collect::<Option<_>>();
                if let Some(named) = named.filter(|_| keys.len() == options.len()) {
                    *options = named;
                }
            }
            result.set_request(request);
        }
        self.redacted &= self.results.iter().any(|result| result.request.is_none());
    }
}
