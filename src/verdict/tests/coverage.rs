use super::examples::{covering, of_kind};
use crate::run::CaseResult;
use crate::task::Kind;
use crate::verdict::coverage::Coverage;

#[test]
fn one_step_under_any_minimum_is_named() {
    assert!(Coverage::of(&covering()).ok);
    let needs = |change: fn(&mut Vec<CaseResult>)| {
        let mut cases = covering();
        change(&mut cases);
        let coverage = Coverage::of(&cases);
        assert!(!coverage.ok);
        coverage.shortfalls()
    };
    assert_eq!(needs(|cases| _ = cases.pop()), "it needs 40 cases");
    assert_eq!(
        needs(|cases| cases[10].answers["q"] = of_kind(Kind::Noul, &[1.0, 0.0])),
        "it needs 5 questions of each type"
    );
    assert_eq!(
        needs(|cases| cases[1].answers["q"] = of_kind(Kind::Score, &[1.0, 0.0])),
        "it needs a choice of every size from 2 to 10"
    );
    assert_eq!(needs(|cases| cases[9].answers.clear()), "it needs a choice of more than 10");
    assert_eq!(
        needs(|cases| cases.iter_mut().for_each(|case| case.tags.retain(|tag| tag != "lang:0"))),
        "it needs 3 languages"
    );
    assert_eq!(
        needs(|cases| cases.iter_mut().for_each(|case| case.characters = 1999)),
        "it needs a state of 2,000 characters"
    );
}
