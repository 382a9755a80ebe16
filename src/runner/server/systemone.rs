//! `POST /v1/systemone`: the decision model API, on any server that offers it.

use super::dialect::{Dialect, Route, ServerAnswer};
use super::http::{Http, HttpResult};
use crate::task::decision::{has_error_and_answers, read_reply};
use crate::task::{Case, Request, Task};

pub const ROUTE: &str = "/v1/systemone";

pub struct SystemOne<'a>(pub Http<'a>);

impl SystemOne<'_> {
    pub const ROUTES: [Route<Self>; 1] = [Route { task: Task::Decision, one: Self::ask, list: None }];

    fn body(&self, request: &Request) -> String {
        let Some(model) = &self.0.server.model else { return request.text().to_owned() };
        let (model, mut members) =
            (serde_json::value::to_raw_value(model).expect("a string is JSON"), request.members());
        members.insert("model".into(), &model);
        serde_json::to_string(&members).expect("its members are JSON")
    }

    fn ask(&self, case: &Case) -> HttpResult<ServerAnswer> {
        let reply = self.0.post_text(ROUTE, &self.body(&case.request))?;
        if has_error_and_answers(&reply) {
            return Err(self.0.malformed("has both an error and answers", &reply));
        }
        let answer = read_reply(&case.request, &reply).map(ServerAnswer::from);
        answer.ok_or_else(|| self.0.malformed("is not JSON with \"answers\"", &reply))
    }
}

impl Dialect for SystemOne<'_> {}
