//! Caveats: the reasons why a pass may prove less than a full check does.

use std::fmt;
use std::ops::Deref;

use indexmap::IndexSet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CaveatKind {
    SomeCases,
    NoHashes,
    Temperature,
    OtherWeights,
    /// A checkpoint ran without the code that it came with.
    OtherCode,
    /// The hub could not be reached, so a branch meant its cached commit.
    CachedRevision,
    /// The model's files do not settle how its embeddings are finished.
    AssumedPreprocessing,

    /// The requests are seeded noise, or generated images.
    RandomInputs,
    /// A command or a server answered, so its weights could not be checked.
    UnverifiedWeights,
    AutoDevice,
    SoftwareDevice,
    UnobservedHardware,
    HiddenGpus,
    TopKCap,
    NoTokenIds,
    PromptCache,
    Tolerance,
    /// A server's chat template writes today's date.
    DatedTemplate,
    NoLogprobs,
    NoContinuation,
    /// A server's completion route applies its chat template.
    NoRawText,
    /// A server says that it runs on a GPU, which cannot be observed.
    ClaimedDevice,
    AllowedSampler,
    AllowedWeights,
    TieMargin,
    Quantile,
    FlipRate,
    CpuOperators,
    /// Some answers pass only because of a baseline.
    Baseline,
    BaselineOfOtherWeights,
    /// A baseline's limit was raised, since there are too few answers to tell it from chance.
    FewAnswers,
    /// Every case with some tag passes only because of a budget.
    FailedTag,
    UncomparedOutputs,
    SkippedPath,
    RoundedAnswers,
    /// A model that ignores the request would pass.
    WeakReference,
    /// A token that is missing from one top-k list may have drifted more than was measured.
    UnlistedTokens,
    /// A server could not provide some answers, or only a sample of token positions was checked.
    Unasked,
    /// `--against-float32`.
    OwnReference,
    ReferenceNotFloat32,
    /// A kind from a later release. It is kept even though its meaning is unknown.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Caveat {
    pub kind: CaveatKind,
    pub message: String,
    /// The caveat comes from the reference, so it applies to every run that is compared with that reference.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub inherited: bool,
}

impl CaveatKind {
    pub fn because(self, message: impl Into<String>) -> Caveat {
        Caveat { kind: self, message: message.into(), inherited: false }
    }
}

impl Caveat {
    pub fn inherit(&self) -> Self {
        Self { inherited: true, ..self.clone() }
    }

    /// Whether a verdict added this caveat. Those are dropped from a saved report, since the next policy may differ.
    pub fn is_from_verdict(&self) -> bool {
        use CaveatKind::*;
        match self.kind {
            Tolerance
            | TieMargin
            | Quantile
            | FlipRate
            | AllowedSampler
            | AllowedWeights
            | CpuOperators
            | Baseline
            | BaselineOfOtherWeights
            | FewAnswers
            | FailedTag
            | UncomparedOutputs
            | SkippedPath
            | RoundedAnswers
            | WeakReference
            | UnlistedTokens
            | Unasked
            | OwnReference
            | ReferenceNotFloat32 => !self.inherited,
            SomeCases | NoHashes | Temperature | OtherWeights | AssumedPreprocessing | UnverifiedWeights
            | AutoDevice | SoftwareDevice | UnobservedHardware | HiddenGpus | TopKCap | NoTokenIds | PromptCache
            | DatedTemplate | NoLogprobs | NoContinuation | NoRawText | ClaimedDevice | RandomInputs | OtherCode
            | CachedRevision | Unknown => false,
        }
    }
}

impl fmt::Display for Caveat {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}", if self.inherited { "from the reference, " } else { "" }, self.message)
    }
}

/// Caveats in order, without duplicates.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(from = "SavedCaveats", into = "SavedCaveats")]
pub struct Caveats(Vec<Caveat>);

#[derive(Serialize, Deserialize, JsonSchema)]
struct SavedCaveats {
    /// Each caveat as text.
    narrowed: Vec<String>,
    /// The reasons why this run proves less than a full check does.
    #[serde(default)]
    caveats: Vec<Caveat>,
}

impl From<Caveats> for SavedCaveats {
    fn from(Caveats(caveats): Caveats) -> Self {
        Self { narrowed: caveats.iter().map(Caveat::to_string).collect(), caveats }
    }
}

impl From<SavedCaveats> for Caveats {
    fn from(SavedCaveats { mut narrowed, caveats }: SavedCaveats) -> Self {
        narrowed.retain(|text| caveats.iter().all(|caveat| caveat.to_string() != *text));
        caveats.into_iter().chain(narrowed.into_iter().map(|text| CaveatKind::Unknown.because(text))).collect()
    }
}

impl FromIterator<Caveat> for Caveats {
    fn from_iter<I: IntoIterator<Item = Caveat>>(caveats: I) -> Self {
        Self(IndexSet::<Caveat>::from_iter(caveats).into_iter().collect())
    }
}

impl Caveats {
    pub fn and(&self, more: impl IntoIterator<Item = Caveat>) -> Self {
        self.iter().cloned().chain(more).collect()
    }
}

impl Deref for Caveats {
    type Target = [Caveat];

    fn deref(&self) -> &[Caveat] {
        &self.0
    }
}
