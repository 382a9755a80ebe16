//! `validate`: every check on a model that needs no inference.

use std::collections::HashMap;
use std::path::Path;

use indexmap::IndexMap;

use crate::diagnose::{Examination, explain};
use crate::model;
use crate::model::weights::{Graph, Tensor};
use crate::model::{Head, Located, Model, OpenOptions, StoredModel, Weights, weights};
use crate::run::{Observed, Run, RunContext};
use crate::task::decision::Profile;
use crate::task::{Planner, Unplanned};
use crate::util::{Failure, Result, Table, count, some_of};
use crate::verdict::Reference;

const OLDEST_OPSET: i64 = 17;

pub fn examine_package(package: &Located, options: &OpenOptions, original: Option<&Path>) -> Examination {
    let mut found = Examination { subject: package.name.clone(), ..Examination::default() };
    if let Err(failure) = examine(&mut found, &package.path, options, original) {
        found.problems.push(failure);
    }
    found
}

fn examine(found: &mut Examination, path: &Path, options: &OpenOptions, original: Option<&Path>) -> Result<()> {
    let stored = StoredModel::open(path, options)?;
    stored.identify()?;
    let (run, task) = (Run::new(stored.describe(RunContext::default()), Observed::default()), stored.task());
    let (what, hashed) = if task.has_questions() { ("package", "manifest") } else { ("model", "digest") };
    found.fact(what, format!("{}, {}", run.package.name, run.package.profile));
    run.package.hub.iter().for_each(|id| found.fact("from", id.clone()));
    found.fact(hashed, format!("sha256 {}", run.package.manifest_sha256.unwrap_or_default()));
    found.warnings.extend(run.caveats.iter().map(ToString::to_string));
    if options.skip_hashes && !task.has_questions() {
        found.warnings.push("--no-hashes has no effect without a manifest".into());
    }
    if !options.shapes.is_empty() {
        stored.usual_cases()?;
    }
    let model = stored.model(None)?;
    found.warnings.extend(model.info.contradictions().chain(model.caveats.iter().map(ToString::to_string)));
    found.fact("files", some_of(model.info.files.keys(), 8));
    found.tables.extend((!task.has_questions()).then(|| model.info.table_of_inferred()));
    examine_weights(found, &model);
    if let Some(original) = original {
        found.tables.push(reduced_precision_table(&original_tensors(original, options)?, model.weights.tensors()));
    }
    if task.takes_tensors()
        && let Some(test_data) = stored.conformance()?
    {
        found.fact("test data", format!("{}, which fit the graph", count(test_data.results.len(), "set")));
    }
    let Some(profile) = model.profile() else { return examine_tokenizer(found, &stored, &model) };
    let Some(conformance) = stored.conformance()? else {
        found.fact("level", "0, listed: it has no conformance file");
        found.warnings.push("the package has no reference; create one with `driftgate record`".into());
        return Ok(());
    };
    let name = conformance.label.clone();
    let reference = Reference::new(conformance, name, true)?;
    examine_reference(found, &reference, profile)?;
    let level = match (found.problems.is_empty() && !options.skip_hashes, reference.coverage.ok) {
        (true, true) => "1, conformant package; for level 2, pass `driftgate check` on a CPU".to_owned(),
        (true, false) => format!("0, listed: coverage is under the minimum ({})", reference.coverage.shortfalls()),
        (false, _) => "0, listed".to_owned(),
    };
    found.fact("level", format!("{level} ({})", run.standard));
    Ok(())
}

fn examine_weights(found: &mut Examination, model: &Model) {
    let tensors = model.weights.tensors();
    let types = some_of(weights::count_by_type(tensors).iter().map(|(kind, count)| format!("{count} {kind}")), 12);
    found.fact("tensors", types);
    let mut counts: IndexMap<_, usize> = IndexMap::new();
    for matrix in tensors.iter().filter(|tensor| tensor.dimensions.len() >= 2) {
        *counts.entry((name_pattern(&matrix.name), matrix.element.clone())).or_default() += 1;
    }
    let rows = counts.into_iter().map(|((name, kind), count)| vec![name, kind, count.to_string()]);
    found.tables.push(Table::new("Weight matrices", &["tensor", "type", "count"], rows));
    match &model.weights {
        Weights::Onnx { graph, signature, .. } => {
            let (inputs, outputs) = match model.arrays() {
                Some(_) => {
                    (some_of(graph.inputs.iter().map(|port| &port.name), 5), some_of(signature.output_names(), 5))
                }
                None => {
                    (some_of(signature.inputs.iter().map(|(port, _)| &port.name), 5), signature.output.name.clone())
                }
            };
            found.fact("graph", format!("opset {}; {inputs} → {outputs}", graph.opset));
            if graph.opset < OLDEST_OPSET && model.profile().is_some() {
                let message = format!("the graph uses opset {}", graph.opset);
                found.problems.push(Failure::invalid(message, format!("export it at opset {OLDEST_OPSET} or later")));
            }
            if graph.quantizes_activations || graph.asks_for_int8 {
                let warning = "the graph quantizes activations (DynamicQuantizeLinear or similar), \
                               so an answer can depend on its batch: run `check --invariance`";
                found.warnings.push(warning.into());
            }
        }
        Weights::Torch(_) => {}
        Weights::Gguf { header, .. } => {
            let Some(profile) = model.profile() else { return };
            let labels = explain::mismatches(model, profile.label_ids());
            if labels.is_empty() {
                found.fact("labels", "each is a single token that matches the GGUF's vocabulary");
            } else {
                let message = format!("labels map to different tokens in the GGUF: {}", some_of(labels, 3));
                found.problems.push(Failure::invalid(message, "use the tokenizer that belongs to these weights"));
            }
            let all = explain::mismatches(model, 0..header.vocabulary.len() as u32);
            found.warnings.extend((!all.is_empty()).then(|| {
                format!("the tokenizer and the GGUF differ on {}: {}", count(all.len(), "token"), some_of(&all, 2))
            }));
        }
    }
}

/// A GGUF's embedded tokenizer runs in the worker, so only a real run tests it.
fn examine_tokenizer(found: &mut Examination, stored: &StoredModel, model: &Model) -> Result<()> {
    let Head::Text { planner, tokenizer: Some(tokenizer), .. } = &model.head else { return Ok(()) };
    let cases = stored.usual_cases()?;
    for case in &cases {
        if let Err(Unplanned::Failed(failure)) = planner.plan(&case.request, &**tokenizer) {
            return Err(failure.at(format_args!("the built-in case '{}'", case.id)));
        }
    }
    let (tokens, cases) = (count(tokenizer.size(), "token"), count(cases.len(), "built-in request"));
    found.fact("tokenizer", format!("{tokens}; it tokenizes all {cases}"));
    Ok(())
}

fn examine_reference(found: &mut Examination, reference: &Reference, profile: &Profile) -> Result<()> {
    let results = &reference.run.results;
    let questions = count(results.iter().map(|result| result.answers.len()).sum(), "answered question");
    let coverage = if reference.coverage.ok { "above" } else { "under" };
    found.fact("cases", format!("{}, with {questions}: {coverage} the standard's minimum", results.len()));
    found.fact("reference", reference.origin.trust.clone());
    let libraries = reference.run.runtime.libraries.iter().filter(|(name, _)| *name != "seconds");
    let recorded = some_of(libraries.map(|(name, value)| format!("{name} {value}")), 10);
    if recorded.is_empty() {
        found.warnings.push("the manifest does not say what recorded the conformance file".into());
    } else {
        found.fact("recorded by", recorded);
    }
    let mut mismatched = Vec::new();
    for result in results {
        let refused = match result.request.as_ref().map(|request| profile.plan(request)) {
            Some(Err(Unplanned::Failed(failure))) => return Err(failure.at(format_args!("case '{}'", result.id))),
            planned => matches!(planned, Some(Err(_))),
        };
        mismatched.extend((refused != result.refusal.is_some()).then_some(&result.id));
    }
    if !mismatched.is_empty() {
        let ids = some_of(mismatched, 5);
        found
            .warnings
            .push(format!("`check` will fail: the package and its reference disagree on whether to refuse {ids}"));
    }
    Ok(())
}

/// Turns `blk.0.ffn_up.weight` into `blk.N.ffn_up.weight`, so that all layers are counted together.
fn name_pattern(name: &str) -> String {
    let parts = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    parts.map(|part| if part[0].is_ascii_digit() { "N".into() } else { String::from_utf8_lossy(part) }).collect()
}

fn original_tensors(path: &Path, options: &OpenOptions) -> Result<Vec<Tensor>> {
    let options = OpenOptions { weights: None, ..options.clone() };
    Ok(match path.extension().and_then(|extension| extension.to_str()) {
        Some("gguf") => model::read_shards(path)?.tensors,
        Some("onnx") => Graph::read(path)?.tensors,
        _ => StoredModel::open(path, &options)?.model(None)?.weights.tensors().to_vec(),
    })
}

fn reduced_precision_table(original: &[Tensor], derived: &[Tensor]) -> Table {
    let by_name: HashMap<&str, &Tensor> = derived.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect();
    // ONNX quantizers add a suffix to a tensor's name.
    let renamed = |was: &Tensor| {
        let suffixed =
            |now: &&Tensor| now.name.strip_prefix(&was.name).is_some_and(|suffix| suffix.starts_with(['_', '.']));
        derived.iter().filter(suffixed).find(|now| now.dimensions == was.dimensions)
    };
    let row = |was: &Tensor| match by_name.get(was.name.as_str()).copied().or_else(|| renamed(was)) {
        Some(now) => {
            (now.bits() < was.bits()).then(|| vec![was.name.clone(), was.element.clone(), now.element.clone()])
        }
        None => (was.dimensions.len() >= 2).then(|| vec![was.name.clone(), was.element.clone(), "(not found)".into()]),
    };
    let rows: Vec<_> = original.iter().filter_map(row).collect();
    let title = format!("Lower precision than the original: {} of {}", rows.len(), count(original.len(), "tensor"));
    Table::new(title, &["tensor", "original", "now"], rows)
}
