//! Upgrades runs from earlier releases. Their errors and caveats have no `kind`, so only this module parses messages.

use clap::ValueEnum;
use sha2::{Digest, Sha256};

use super::{Caveat, CaveatKind, ModelInfo, Run, Runtime};
use crate::task::{Pooling, Preprocessing, Source, Sourced};
use crate::util::{Failure, Outcome, ProblemKind};

/// The prefixes of the messages in releases 140cd8f and 1f3c0be. Do not update them when current messages change.
const PLACEMENT: [&str; 4] =
    ["work fell back from ", "nothing ran on ", "layers were left off ", "there is no evidence of where"];
const INHERITED: &str = "from the reference, ";
const CAVEATS: [(&str, CaveatKind); 24] = [
    ("--case ", CaveatKind::SomeCases),
    ("--tag ", CaveatKind::SomeCases),
    ("--no-hashes:", CaveatKind::NoHashes),
    ("--set temperature.", CaveatKind::Temperature),
    ("--weights ", CaveatKind::OtherWeights),
    ("the package's hashes are unverified", CaveatKind::UnverifiedWeights),
    ("--device auto:", CaveatKind::AutoDevice),
    ("--allow-software-device:", CaveatKind::SoftwareDevice),
    ("the hardware behind ", CaveatKind::UnobservedHardware),
    ("CUDA_VISIBLE_DEVICES:", CaveatKind::HiddenGpus),
    ("the server lists only ", CaveatKind::TopKCap),
    ("the server takes and gives no token ids", CaveatKind::NoTokenIds),
    ("the server's prompt cache ", CaveatKind::PromptCache),
    ("--tolerance ", CaveatKind::Tolerance),
    ("--tie-margin ", CaveatKind::TieMargin),
    ("--quantile ", CaveatKind::Quantile),
    ("--max-flip-rate ", CaveatKind::FlipRate),
    ("--allow-cpu-op:", CaveatKind::CpuOperators),
    ("rounded answers:", CaveatKind::RoundedAnswers),
    ("a weak reference:", CaveatKind::WeakReference),
    ("unlisted tokens:", CaveatKind::UnlistedTokens),
    ("a sample:", CaveatKind::Unasked),
    ("--against-float32: the reference is not", CaveatKind::ReferenceNotFloat32),
    ("--against-float32:", CaveatKind::OwnReference),
];

pub fn migrate(run: Run) -> Run {
    let (error, caveats) = (run.error.map(problem_with_kind), run.caveats.iter().map(caveat_with_kind).collect());
    let preprocessing =
        run.preprocessing.max_length.is_none().then(|| preprocessing_of(&run.package, &run.runtime)).flatten();
    let legacy_tokens = run.redacted && run.format_version == 2 && run.task.is_per_token();
    Run { error, caveats, legacy_tokens, preprocessing: preprocessing.unwrap_or(run.preprocessing), ..run }
}

/// Release 1f3c0be saved preprocessing as text: in `inferred` for a local run, and in the provenance for a command.
fn preprocessing_of(package: &ModelInfo, runtime: &Runtime) -> Option<Preprocessing> {
    fn part<T>(package: &ModelInfo, name: &str, parse: fn(&str) -> Option<T>) -> Option<Sourced<T>> {
        Source::Unknown.gave(parse(&package.inferred.get(name)?.value))
    }
    let max_length = part(package, "max length", |text| text.parse().ok());
    Some(Preprocessing {
        max_length: Some(max_length.or(Preprocessing::claimed(&runtime.libraries).max_length)?),
        pooling: part(package, "pooling", |text| Pooling::from_str(text, false).ok()),
        normalize: part(package, "normalize", |text| text.parse().ok()),
        prompt: part(package, "prompt", |text| Some(text.to_owned())),
        ..Preprocessing::default()
    })
}

fn problem_with_kind(problem: Failure) -> Failure {
    let is_placement =
        problem.outcome == Outcome::NotAsAsked && PLACEMENT.iter().any(|start| problem.message.starts_with(start));
    let kind = match problem.kind {
        ProblemKind::Unknown if is_placement => ProblemKind::Placement,
        ProblemKind::Unknown => problem.outcome.into(),
        kind => kind,
    };
    problem.of_kind(kind)
}

fn caveat_with_kind(caveat: &Caveat) -> Caveat {
    let message = caveat.message.trim_start_matches(INHERITED);
    let known = CAVEATS.iter().find(|(start, _)| caveat.kind == CaveatKind::Unknown && message.starts_with(start));
    let inherited = caveat.inherited || message != caveat.message;
    Caveat { kind: known.map_or(caveat.kind, |&(_, kind)| kind), message: message.to_owned(), inherited }
}

/// Format 2 encrypted token ids with this Feistel network.
pub fn permute_as_format_2(key: &[u8], position: u32, id: u32, hide: bool) -> u32 {
    let round = |(left, right): (u16, u16), number: u8| {
        let digest = Sha256::digest([key, &position.to_le_bytes(), &right.to_le_bytes(), &[number]].concat());
        (right, left ^ u16::from_le_bytes([digest[0], digest[1]]))
    };
    let (left, right) =
        if hide { [0, 1, 2, 3] } else { [3, 2, 1, 0] }.into_iter().fold(((id >> 16) as u16, id as u16), round);
    u32::from(right) << 16 | u32::from(left)
}
