//! `approve`: saves a gate's baseline beside its reference, and adds it to `driftgate.toml`.

use std::path::{Path, PathBuf};

use clap::Args;
use toml_edit::{Array, DocumentMut, Item};

use super::arguments::Options;
use super::config::{Config, relative_to};
use super::gates::{ConfigArgs, Merged, Purpose};
use super::resolve::Subjects;
use crate::gate::{Accepted, Approving, NewRequests, Sources};
use crate::report::terminal::Screen;
use crate::run;
use crate::run::RunContext;
use crate::settings::{Device, Precision};
use crate::util::drafts::Draft;
use crate::util::{Failure, Outcome, Result, Table, drafts, files, limits, some_of};
use crate::verdict::Policy;

#[derive(Args)]
pub struct Approve {
    #[command(flatten)]
    config: ConfigArgs,
}

/// The keys to set in a gate's table.
struct Keys {
    gate: String,
    baseline: Vec<PathBuf>,
    reference: Option<PathBuf>,
}

impl Approve {
    pub fn run(&self) -> Result<Outcome> {
        let no_config = || {
            Failure::usage(
                "approve needs a gate, and this folder has no driftgate.toml",
                "set one up with `driftgate init MODEL`",
            )
        };
        let config = self.config.open(false)?.ok_or_else(no_config)?;
        files::check_writable(&config.path)?;
        let (mut drafts, mut all_keys) = (Vec::new(), Vec::new());
        for merged in self.config.merge_with(&config, Options::default(), Purpose::Check)? {
            let gate = merged.gate.clone().unwrap_or_default();
            let Accepted { runs, reference, table } = accept(&merged).map_err(config.at_gate(&gate))?;
            Screen::show(false, |screen| screen.table(&Table { title: format!("{gate}: {}", table.title), ..table }))?;
            let folder = merged
                .options
                .against
                .reference
                .as_ref()
                .map_or(config.folder().join("references"), |file| file.with_file_name(""));
            let name = Vec::from_iter([gate.as_str()].into_iter().chain(self.config.host.as_deref())).join(".");
            let baseline =
                Vec::from_iter((1..=runs.len()).map(|number| folder.join(format!("{name}.baseline-{number}.json"))));
            let reference = reference.map(|run| (folder.join(format!("{name}.own-weights.json")), run));
            for (path, run) in baseline.iter().zip(&runs) {
                drafts.push(Draft::new(path, may_replace(path, &merged), files::json(run))?);
            }
            if let Some((path, run)) = &reference {
                drafts.extend(run.drafts(path, may_replace(path, &merged))?);
            }
            all_keys.push(Keys { gate, baseline, reference: reference.map(|(path, _)| path) });
        }
        // Read the file again, since it may have been edited during the runs.
        let lock = files::lock(&config.path);
        drafts.push(Draft::new(&config.path, true, files::text(&self.text_with(&config, &all_keys)?))?);
        drafts::install_all(drafts)?;
        drop(lock);
        let what = format!(
            "a baseline for {}, in {}",
            some_of(all_keys.iter().map(|keys| &keys.gate), 9),
            config.path.display()
        );
        let next = "copy the config file and the references to each host, and run `driftgate check`";
        Screen::show(false, |screen| screen.done("APPROVED", &what, next)).map(|()| Outcome::Passed)
    }

    fn text_with(&self, config: &Config, all: &[Keys]) -> Result<String> {
        let text = files::read_text(&config.path, &limits::SETTINGS_FILE)?;
        let mut document: DocumentMut = text.parse().map_err(anyhow::Error::from)?;
        let relative = |path: &PathBuf| relative_to(&config.folder(), path);
        for Keys { gate, baseline, reference } in all {
            let class = self.config.host.iter().flat_map(|class| ["host", class]);
            let table = ["gate", gate].into_iter().chain(class).fold(document.as_item_mut(), inner_table);
            table["baseline"] = toml_edit::value(Array::from_iter(baseline.iter().map(relative)));
            reference.iter().for_each(|path| table["reference"] = toml_edit::value(relative(path)));
        }
        Ok(document.to_string())
    }
}

fn inner_table<'a>(outer: &'a mut Item, key: &str) -> &'a mut Item {
    let mut table = toml_edit::Table::new();
    table.set_implicit(true);
    let new = if outer.is_inline_table() { toml_edit::value(table.into_inline_table()) } else { table.into() };
    outer[key].or_insert(new)
}

/// Only what an earlier `approve` wrote.
fn may_replace(path: &Path, merged: &Merged) -> bool {
    let is_reference = merged.options.against.reference.as_ref().is_some_and(|it| files::same_file(it, path));
    is_reference || run::read_saved(path).is_ok_and(|run| run.approved_for.is_some())
}

fn accept(merged: &Merged) -> Result<Accepted> {
    let Options { model, against, run, policy, .. } = &merged.options;
    if against.against_float32.is_on() || run.target.device == Some(Device::CudaAll) {
        let next = "give the gate a `reference`, and approve with a host class that has one device";
        return Err(Failure::usage("a baseline needs a saved reference and one device", next));
    }
    let sources = run.sources(merged.gate.clone().unwrap_or_default(), model.clone(), against.reference.clone());
    let sources = Sources { float32: None, new_requests: merged.new_requests(NewRequests::Refuse), ..sources };
    let target = &run.target(Precision::Fast, &Subjects::of_sources(std::slice::from_ref(&sources)))?;
    let policy = &Policy { baseline_sources: Vec::new(), ..policy.policy() };
    let context = RunContext { allowed_cpu_ops: policy.allowed_cpu_ops.clone(), ..run.context() };
    Approving { sources: &sources, target, float32: run.float32_on_cpu(), policy, context }.run()
}
