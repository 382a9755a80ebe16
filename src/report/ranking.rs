//! Ranks failures, one host at a time, since a fleet can have millions.

use std::collections::HashSet;
use std::rc::Rc;

use crate::verdict::{CaseVerdict, JudgedRun};

pub struct FailedAnswer<'a> {
    pub gravity: f64,
    pub host: &'a JudgedRun,
    pub case: &'a CaseVerdict,
    /// `None` if the case failed without numbers. Equal ids are shared, since every position of every text may fail.
    pub id: Option<Rc<String>>,
}

/// Each failing answer of the cases that are `wanted`, and each that failed without numbers, worst first.
pub fn failures(host: &JudgedRun, wanted: impl Fn(&str) -> bool) -> Vec<FailedAnswer<'_>> {
    let (scores, mut found, mut ids) = (&host.verdict().scores, Vec::new(), HashSet::new());
    // Another tool's report gives a reason for every failure, so there a reason does not imply severity.
    let outright = if scores.judged.is_empty() { 1.0 } else { 2.0 };
    for case in scores.failures.iter().filter(|case| wanted(&case.id)) {
        found.extend(case.reason.iter().map(|_| FailedAnswer {
            gravity: outright + case.max_dp,
            host,
            case,
            id: None,
        }));
        for (id, answer) in case.failing() {
            let id = Rc::new(id.into_owned());
            ids.insert(Rc::clone(&id));
            found.push(FailedAnswer { gravity: answer.gravity(), host, case, id: ids.get(&id).cloned() });
        }
    }
    worst_first(&mut found);
    found
}

pub fn worst_first(failures: &mut [FailedAnswer]) {
    failures.sort_by(|a, b| b.gravity.total_cmp(&a.gravity));
}
