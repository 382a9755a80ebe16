//! Judges what a server generated, where that is not a list of probabilities.

use super::budget::Budget;
use super::policy::Policy;
use super::ratio::OUTLIER;
use crate::run::{Departure, DepartureKind, Generation, Run};
use crate::util::scientific;

const UNPARSED: &str =
    "makes the server answer HTTP 500, since it cannot parse its own output (see --skip-chat-parsing)";

pub struct GenerationRules<'a> {
    policy: &'a Policy,
    /// A departure is a flip, and is excused as one is.
    widest_gap: f64,
    has_flips_to_spare: bool,
}

impl<'a> GenerationRules<'a> {
    pub fn new(run: &Run, policy: &'a Policy) -> Self {
        let of_baseline = policy.baseline.as_ref().map_or(0.0, |baseline| OUTLIER * baseline.widest_flip);
        let mut rules = Self { policy, widest_gap: policy.tie_margin.max(of_baseline), has_flips_to_spare: false };
        let paths = || run.results.iter().flat_map(|result| result.paths.values());
        let generations = || paths().filter_map(|path| path.generation.as_ref());
        let flips = generations().flat_map(|it| &it.departures).filter(|it| !rules.excuses(it)).count();
        let tokens = paths().map(|path| path.answers.len()).chain(generations().map(|it| it.matched)).sum::<usize>();
        rules.has_flips_to_spare = flips <= Budget::for_sample(policy, [tokens + flips; 2]).flips.allowed;
        rules
    }

    fn excuses(&self, departure: &Departure) -> bool {
        let is_allowed_end = departure.kind == DepartureKind::End && self.policy.allow_sampler;
        departure.gap <= self.widest_gap || is_allowed_end || self.has_flips_to_spare
    }

    /// A sign of a sampler or a stop word.
    pub fn sampler_fault(&self, generation: &Generation) -> Option<String> {
        let sampled = generation.sampled_at.filter(|_| !self.policy.allow_sampler).map(|position| {
            format!("at temperature 0, the token after position {position} is not the top of the server's own list")
        });
        let ended = generation.departures.iter().find(|it| it.kind == DepartureKind::End && !self.excuses(it));
        sampled.or(ended.map(|it| format!("the text ends after position {}, where the reference goes on", it.position)))
    }

    pub fn fault(&self, generation: &Generation) -> Option<String> {
        let departed =
            generation.departures.iter().find(|it| !self.excuses(it)).map(|Departure { position, kind, gap }| {
                let how = match gap {
                    _ if *kind == DepartureKind::Unparsed => UNPARSED.to_owned(),
                    1.0.. => "is not in the reference's top-k".to_owned(),
                    _ => format!("has a probability {} below the top token's in the reference", scientific(*gap)),
                };
                format!("the token generated after position {position} {how}")
            });
        self.sampler_fault(generation).or(departed)
    }

    /// How many departures pass only because of a baseline.
    pub fn covered(&self, generation: &Generation) -> usize {
        generation.departures.iter().filter(|it| it.gap > self.policy.tie_margin && it.gap <= self.widest_gap).count()
    }
}
