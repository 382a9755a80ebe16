//! `record --into-package`: writes a new conformance file and updates the manifest, so that both change or neither.

use std::fs;

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::{Value, json};

use super::package::{Format, StoredModel};
use crate::run::{CaseResult, IMPLEMENTATION, Run};
use crate::task::{Answer, Request};
use crate::util::{Failure, Result, files, limits};

#[derive(Serialize)]
struct ConformanceLine<'a> {
    id: &'a str,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    tags: &'a [String],
    request: &'a Option<Request>,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    expected: IndexMap<&'a str, Answer>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Value>,
}

fn conformance_line(result: &CaseResult) -> String {
    let expected = result.answers.iter().map(|(id, answer)| (id.as_str(), answer.values.clone().into()));
    let line = ConformanceLine {
        id: &result.id,
        tags: &result.tags,
        request: &result.request,
        expected: expected.collect(),
        error: result.refusal.as_ref().map(|message| json!({"type": "request_refused", "message": message})),
    };
    // This is safe because JSON strings never contain a raw line break.
    serde_json::to_string(&line).expect("a case is JSON").replace(['\r', '\n'], " ") + "\n"
}

impl StoredModel {
    pub fn conformance_name(&self) -> Result<String> {
        let Format::NoulXp(manifest) = &self.format else {
            let message = "only a NoulXP or OpenDXP package can store a conformance file";
            return Err(Failure::usage(message, "record with --output FILE"));
        };
        Ok(manifest.conformance.as_ref().map_or("conformance.jsonl", |entry| &entry.file.path).to_owned())
    }

    pub fn store_conformance(&self, run: &Run) -> Result<()> {
        if run.runtime.libraries.is_empty() {
            return Err(Failure::invalid(
                "the command did not report its provenance; only the model's own code may record a conformance file",
                r#"make it print {"provenance": {...}} first, with its libraries, dtype and device"#,
            ));
        }
        let text: String = run.results.iter().map(conformance_line).collect();
        let mut generated_by = json!(run.runtime.libraries);
        generated_by["tool"] = IMPLEMENTATION.into();
        let mut manifest: Value = files::read_json(&self.manifest_path, &limits::SETTINGS_FILE)?;
        manifest["conformance"] = json!({
            "path": "",
            "sha256": files::sha256(&text),
            "cases": run.results.len(),
            "questions": run.results.iter().map(|result| result.answers.len()).sum::<usize>(),
            "errors": run.results.iter().filter(|result| result.refusal.is_some()).count(),
            "tolerance": {"max_abs_dp": 0.01, "tie_margin": 0.001},
            "generated_by": generated_by,
        });
        let mut store_as = |name: &str| {
            files::write_text(&self.root.join(name), &text)?;
            manifest["conformance"]["path"] = name.into();
            files::write_json(&self.manifest_path, &manifest)
        };
        // Two files cannot be replaced atomically. Going through a temporary name keeps the manifest valid throughout.
        let name = self.conformance_name()?;
        let temporary = format!("conformance-{}.jsonl", &files::sha256(&text)[..12]);
        store_as(&temporary)?;
        if name != temporary {
            store_as(&name)?;
            let _ = fs::remove_file(self.root.join(temporary));
        }
        Ok(())
    }
}
