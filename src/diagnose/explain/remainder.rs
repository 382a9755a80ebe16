//! Explains the drift that remains at float32: the weights, the reference, or an unknown cause.

use indexmap::IndexSet;

use super::experimenter::Evidence;
use super::tokenizer;
use crate::gate::{Cause, CauseKind, ChangedTensor, Gate};
use crate::model::Model;
use crate::run::{CaseResult, Digests, FactKind, Run, TargetKind};
use crate::util::{count, scientific, some_of};
use crate::verdict::{JudgedRun, Reference, ReferenceKind, changed, only_the_longest_fail};

pub fn cause(gate: &Gate, first: &JudgedRun, evidence: &Evidence) -> Cause {
    // Servers and commands have no float32 run, since we cannot set their precision.
    let float32 = evidence.float32.as_ref().filter(|host| !host.verdict().passed);
    if let Some(fault) = float32.and_then(|host| host.run().results.iter().find_map(|result| result.fault.as_ref())) {
        let next = "convert the weights again: they contain a NaN or an infinity, or overflow";
        return Cause::new(CauseKind::Weights, format!("{fault}, even at float32"), next);
    }

    let left = match float32 {
        Some(host) => format!("even at float32 the max drift is {}", scientific(host.verdict().scores.max_abs_dp)),
        None => format!("the max drift is {}", scientific(first.verdict().scores.max_abs_dp)),
    };
    let (reference, run) = (gate.reference, first.run());
    let found = other_weights(gate, run, evidence.changed_tensors.as_deref())
        .or_else(|| other_int8_kernels(reference, run))
        .or_else(|| reduced_precision_reference(reference))
        .or_else(|| only_long_texts(gate, first))
        .or_else(|| tokenizer::suspect_from_drift(gate, first))
        .or_else(|| quantized(gate))
        .or_else(|| other_libraries(reference, run));
    let cause = found.or_else(|| faulty_export(reference, run)).unwrap_or_else(|| {
        let evidence = match run.takes_text() {
            true => "no setting or temperature explains it; either the weights or the tokens may differ",
            false => "no setting explains it; the graph, its weights or an operator of this runtime may differ",
        };
        let next = "run `driftgate record` on a known-good model and explain against that run, \
                    or pass that model with --against";
        Cause::new(CauseKind::Unknown, evidence.into(), next)
    });
    Cause { evidence: format!("{left}, and {}", cause.evidence), ..cause }
}

pub fn other_weights(gate: &Gate, run: &Run, changed: Option<&[ChangedTensor]>) -> Option<Cause> {
    let reference = gate.reference;
    let [was, is] = [&reference.run, run].map(|run| run.package.weight_types.join(", "));
    let has_other_hash = reference.has_other_weights(run);
    let evidence = [
        has_other_hash.then(|| "the weights' hash differs".to_owned()),
        (has_other_hash && was != is).then(|| format!("the reference has {was} weights, but these are {is}")),
        changed.map(describe_tensors),
        changed.and_then(|_| changed_attributes(gate)),
    ];
    let evidence = evidence.into_iter().flatten().collect::<Vec<_>>().join("; ");
    let next = "deploy the reference's weights, or accept these ones by recording a new reference (see 'next')";
    let has_other_tensors = changed.is_some_and(|changed| !changed.is_empty());
    (has_other_hash || has_other_tensors).then(|| Cause::new(CauseKind::Weights, evidence, next))
}

/// A graph that quantizes its activations does so at every precision, and each version rounds in its own way.
fn other_int8_kernels(reference: &Reference, run: &Run) -> Option<Cause> {
    let [was, now] = [&reference.run, run].map(|run| &run.runtime.backend);
    let evidence =
        format!("the reference was recorded with {was}, and this is {now}: int8 results vary between versions");
    let next = "pin the reference's version, or gate the model by its mean drift with `driftgate approve`";
    let is_alike = reference.run.runtime.target == run.runtime.target && run.package.quantizes_activations;
    (is_alike && was != now).then(|| Cause::new(CauseKind::Arithmetic, evidence, next))
}

fn only_long_texts(gate: &Gate, first: &JudgedRun) -> Option<Cause> {
    let ids = only_the_longest_fail(first.run(), &first.verdict().scores).filter(|_| gate.target.local().is_some())?;
    let export =
        "suspect the export: tracing keeps only the branches that its example's length took, so export it again";
    let (tokens, next) = match gate.reference.run.results.iter().any(CaseResult::shows_tokens) {
        true => (", though their tokens are the reference's", export.to_owned()),
        false => ("", format!("check that the reference has the same max length; if it does, {export}")),
    };
    Some(Cause::new(CauseKind::Path, format!("only the longest texts fail ({ids}){tokens}"), &next).suspected())
}

fn reduced_precision_reference(reference: &Reference) -> Option<Cause> {
    let runtime = reference.reduced_precision()?;
    let evidence = format!("the reference was recorded with {runtime}, whose arithmetic depends on the machine");
    let next = "record a float32 reference, or approve a separate reference for each host class";
    Some(Cause::new(CauseKind::Reference, evidence, next))
}

/// For a reference that does not identify its weights.
fn quantized(gate: &Gate) -> Option<Cause> {
    let model = gate.model?;
    let unhashed = gate.reference.run.package.files.is_empty()
        || gate.reference.run.package.is_checkpoint
        || gate.reference.origin.kind == ReferenceKind::PackageConformance;
    let evidence = format!("these {} weights differ from the reference's", model.info.weight_types.join(" and "));
    let next = "deploy higher-precision weights, or accept this drift by recording a new reference (see 'next')";
    (unhashed && model.weights.is_quantized()).then(|| Cause::new(CauseKind::Weights, evidence, next))
}

fn faulty_export(reference: &Reference, run: &Run) -> Option<Cause> {
    let is_export =
        reference.run.package.is_checkpoint && !run.package.is_checkpoint && run.runtime.target == TargetKind::Local;
    let evidence = "the reference is a checkpoint, so the export is faulty or was made from other weights";
    is_export.then(|| Cause::new(CauseKind::Weights, evidence.into(), "export that checkpoint again").suspected())
}

fn other_libraries(reference: &Reference, run: &Run) -> Option<Cause> {
    let recorded = &reference.run;
    let versions = changed(recorded, run, |kind| kind == FactKind::Software)?;
    let next = "pin the reference's versions, or approve these and record again";
    let evidence = format!("the reference was recorded with different libraries: {versions}");
    (recorded.runtime.target == run.runtime.target && recorded.package.is_checkpoint == run.package.is_checkpoint)
        .then(|| Cause::new(CauseKind::Reference, evidence, next))
}

/// The tensors that differ from the original or the reference. `None` if there is nothing to compare with.
pub fn changed_tensors(gate: &Gate, original: Option<&Model>) -> Option<Vec<ChangedTensor>> {
    let model = gate.model.filter(|_| gate.target.local().is_some())?;
    match original {
        Some(original) => changed_tensors_of(model, &original.digests().ok()?),
        None if model.info.is_checkpoint != gate.reference.run.package.is_checkpoint => None,
        None => changed_tensors_of(model, &gate.reference.run.tensors),
    }
}

pub fn changed_tensors_of(model: &Model, before: &Digests) -> Option<Vec<ChangedTensor>> {
    let now = (!before.is_empty()).then(|| model.digests().ok())??;
    // Different formats name their tensors differently, so they cannot be compared.
    now.keys().find(|name| before.contains_key(*name))?;
    let names = now.keys().chain(before.keys().filter(|name| !now.contains_key(*name)));
    let change = |name: &String| {
        let (was, is) = (before.get(name), now.get(name));
        let same = was.zip(is).is_some_and(|(was, is)| was.sha256 == is.sha256 && was.element == is.element);
        (!same).then(|| ChangedTensor {
            name: name.clone(),
            layer: is.or(was).and_then(|tensor| tensor.layer),
            was: was.map(|tensor| tensor.element.clone()),
            is: is.map(|tensor| tensor.element.clone()),
        })
    };
    Some(names.filter_map(change).collect())
}

fn describe_tensors(changed: &[ChangedTensor]) -> String {
    let name = |it: &ChangedTensor| it.layer.map_or(it.name.clone(), |layer| format!("{} (layer {layer})", it.name));
    match changed {
        [] => "every tensor is the same, so the graph or the metadata has changed".to_owned(),
        _ => format!("{} changed: {}", count(changed.len(), "tensor"), some_of(changed.iter().map(name), 3)),
    }
}

fn changed_attributes(gate: &Gate) -> Option<String> {
    let (before, now) = (&gate.reference.run.attributes, gate.model?.attributes());
    let keys: IndexSet<&String> =
        before.keys().chain(now.keys()).filter(|key| before.get(*key) != now.get(*key)).collect();
    let shown = |value: Option<&String>| value.map_or("not set".to_owned(), String::clone);
    let changes =
        keys.iter().map(|&key| format!("{key} is {}, and was {}", shown(now.get(key)), shown(before.get(key))));
    (!before.is_empty() && !keys.is_empty()).then(|| some_of(changes, 3))
}
