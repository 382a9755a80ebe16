//! The sentence-transformers config files: the modules that follow the transformer, and the max sequence length.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::num::NonZeroUsize;

use clap::ValueEnum;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::layout::Layout;
use crate::model::detection::Stated;
use crate::task::Pooling;
use crate::util::{Failure, Result, shorten};

/// Before sentence-transformers 5.4, each pooling mode had its own boolean key.
const SWITCHES: [(&str, &str); 4] =
    [("mean_tokens", "mean"), ("cls_token", "cls"), ("lasttoken", "last"), ("max_tokens", "max")];

#[derive(Deserialize)]
struct Module {
    #[serde(rename = "type")]
    class: String,
    #[serde(default)]
    path: String,
}

impl Module {
    fn kind(&self) -> &str {
        self.class.rsplit('.').next().unwrap_or_default()
    }
}

/// sentence-transformers reads the first of these that exists.
const TRANSFORMER_FILES: [&str; 7] = ["bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"];
const OWN_FILE: &str = "config_sentence_transformers.json";

#[derive(Default, Deserialize)]
struct Transformer {
    max_seq_length: Option<usize>,
    do_lower_case: Option<bool>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Default, Deserialize)]
struct Own {
    model_type: Option<String>,
    prompts: Option<BTreeMap<String, Option<String>>>,
    default_prompt_name: Option<String>,
    truncate_dim: Option<NonZeroUsize>,
    activation_fn: Option<String>,
}

pub struct Modules {
    listed: Option<Vec<Module>>,
    pooling: Option<Stated<Map<String, Value>>>,
    transformer: Option<Stated<Transformer>>,
    own: Option<Own>,
}

fn not_applied(file: &str, what: impl Display) -> Failure {
    let next =
        "check the model's own code with --command, or remove that from the file if your server does not apply it";
    Failure::invalid(format!("{file} has {what}, which driftgate does not apply"), next)
}

impl Modules {
    pub fn read(layout: &mut Layout) -> Result<Self> {
        let listed: Option<Vec<Module>> = layout.read("modules", "modules.json")?;
        let folder = match &listed {
            Some(listed) => listed.iter().find(|module| module.kind() == "Pooling").map(|module| module.path.as_str()),
            None => Some("1_Pooling"),
        };
        let mut pooling = None;
        if let Some(name) = folder.map(|folder| format!("{folder}/config.json")) {
            pooling = layout.read("pooling", &name)?.map(|config| (config, name));
        }
        let mut transformer = None;
        for kind in TRANSFORMER_FILES {
            let (name, role) = (
                format!("sentence_{kind}_config.json"),
                if kind == "bert" { "transformer config" } else { "older transformer config" },
            );
            if transformer.is_none() {
                transformer = layout.read(role, &name)?.map(|config| (config, name));
            }
        }
        Ok(Self { listed, pooling, transformer, own: layout.read("prompts", OWN_FILE)? })
    }

    /// Whether the folder has any of sentence-transformers' files.
    pub fn exist(&self) -> bool {
        self.listed.is_some() || self.pooling.is_some() || self.transformer.is_some() || self.own.is_some()
    }

    pub fn lack_their_list(&self) -> bool {
        self.exist() && self.listed.is_none()
    }

    /// Fails for a kind of model that would be taken for another.
    pub fn check_kind(&self) -> Result<()> {
        let kind = self.own.as_ref().and_then(|own| own.model_type.as_deref()).unwrap_or("SentenceTransformer");
        let embeds = kind == "SentenceTransformer" && self.embedder_evidence().is_some();
        // An embedder's other modules are left to its graph, but custom code under a usual name would be misread.
        let is_foreign = |(place, module): &(usize, &Module)| {
            let is_custom = !module.class.starts_with("sentence_transformers.");
            match module.kind() {
                kind if *place == 0 => is_custom || kind != "Transformer",
                "Pooling" | "Normalize" => is_custom || !embeds,
                _ => !embeds,
            }
        };
        if let Some((_, module)) = self.listed.iter().flatten().enumerate().find(is_foreign) {
            return Err(not_applied("modules.json", format_args!("the module {}", module.class)));
        }
        if ["SentenceTransformer", "CrossEncoder"].contains(&kind) {
            Ok(())
        } else {
            Err(not_applied(OWN_FILE, format_args!("model_type {kind}")))
        }
    }

    /// sentence-transformers passes every key of these files to a module, so an unknown one may change the answers.
    pub fn check_keys(&self) -> Result<()> {
        if let Some(module) =
            self.listed.iter().flatten().next().filter(|module| !["", "."].contains(&module.path.as_str()))
        {
            return Err(not_applied("modules.json", format_args!("the path {} for its transformer", module.path)));
        }
        let is_empty = |value: &Value| {
            value.is_null() || value.as_object().is_some_and(|it| it.keys().all(|key| key == "trust_remote_code"))
        };
        let is_one_of = |value: &Value, usual: [&str; 2]| usual.iter().any(|it| value == it);
        for (transformer, file) in self.transformer.as_slice() {
            for (key, value) in &transformer.others {
                let is_usual = match key.as_str() {
                    "unpad_inputs" | "backend" => true,
                    "transformer_task" => is_one_of(value, ["feature-extraction", "sequence-classification"]),
                    "module_output_name" => is_one_of(value, ["token_embeddings", "scores"]),
                    "modality_config" if value.get("message").is_some() => {
                        return Err(not_applied(file, "a modality_config with \"message\" (a chat template)"));
                    }
                    "modality_config" => {
                        value["text"]["method"] == "forward"
                            && is_one_of(&value["text"]["method_output_name"], ["last_hidden_state", "logits"])
                    }
                    _ => is_empty(value),
                };
                if !is_usual {
                    return Err(not_applied(file, format_args!("{key} = {}", shorten(&value.to_string(), 80))));
                }
            }
        }
        let is_known = |key: &&String| {
            key.starts_with("pooling_mode") || key.ends_with("embedding_dimension") || *key == "include_prompt"
        };
        match self.pooling.as_ref().and_then(|(config, file)| Some((config.keys().find(|key| !is_known(key))?, file))) {
            Some((key, file)) => Err(not_applied(file, key)),
            None => Ok(()),
        }
    }

    /// The default prompt, which is prepended to every text unless the caller picks another.
    pub fn prompt(&self) -> Result<Option<Stated<String>>> {
        let Some(Own { prompts, default_prompt_name: Some(name), .. }) = &self.own else { return Ok(None) };
        // These two always exist, and are empty unless the file has them.
        let prompt = prompts
            .as_ref()
            .and_then(|all| all.get(name))
            .or(["query", "document"].contains(&name.as_str()).then_some(&None));
        let unknown = || {
            Failure::invalid(
                format!("{OWN_FILE} has default_prompt_name {name}, but no such prompt"),
                "correct that file",
            )
        };
        Ok(prompt
            .ok_or_else(unknown)?
            .clone()
            .filter(|prompt| !prompt.is_empty())
            .map(|prompt| (prompt, OWN_FILE.into())))
    }

    pub fn truncate_dim(&self) -> Option<Stated<usize>> {
        Some((self.own.as_ref()?.truncate_dim?.get(), OWN_FILE.into()))
    }

    pub fn activation(&self) -> Option<&str> {
        self.own.as_ref()?.activation_fn.as_deref()
    }

    fn kinds(&self) -> impl Iterator<Item = &str> {
        self.listed.iter().flatten().map(Module::kind)
    }

    /// The file that identifies this as an embedding model, if there is one.
    pub fn embedder_evidence(&self) -> Option<String> {
        let listed = self.kinds().any(|kind| kind == "Pooling").then(|| "modules.json".to_owned());
        listed.or(self.pooling.as_ref().map(|(_, file)| file.clone()))
    }

    pub fn pooling(&self) -> Result<Option<Stated<Pooling>>> {
        let Some((config, file)) = &self.pooling else { return Ok(None) };
        let modes: Vec<&str> = match config.get("pooling_mode") {
            Some(Value::String(mode)) => vec![mode],
            Some(Value::Array(modes)) => modes.iter().filter_map(Value::as_str).collect(),
            _ => {
                let enabled = config.iter().filter(|(_, on)| **on == true);
                let on = enabled.filter_map(|(key, _)| key.strip_prefix("pooling_mode_"));
                on.map(|switch| SWITCHES.iter().find(|(known, _)| *known == switch).map_or(switch, |it| it.1)).collect()
            }
        };
        let skips_prompt = self.prompt()?.is_some() && config.get("include_prompt").is_some_and(|it| it == false);
        if let ([mode], false) = (&modes[..], skips_prompt)
            && let Ok(pooling) = Pooling::from_str(mode, false)
        {
            return Ok(Some((pooling, file.clone())));
        }
        let (modes, note) = (modes.join(", "), if skips_prompt { ", excluding the prompt" } else { "" });
        let message = format!("{file} specifies an unsupported pooling mode: [{modes}]{note}");
        Err(Failure::invalid(message, "export the graph with a sentence_embedding output, or pass --pooling"))
    }

    pub fn normalize(&self) -> Option<Stated<bool>> {
        // Before the pooling, there is no embedding to normalize.
        self.listed.as_ref().map(|_| {
            (
                self.kinds().skip_while(|kind| *kind != "Pooling").any(|kind| kind == "Normalize"),
                "modules.json".to_owned(),
            )
        })
    }

    /// The first module that only the graph can apply, such as `Dense`, which has its own weights.
    pub fn extra_module(&self) -> Option<&str> {
        self.kinds().skip(1).find(|kind| !["Pooling", "Normalize", "Dropout"].contains(kind))
    }

    /// Each module's class and folder.
    pub fn listed(&self) -> impl Iterator<Item = (&str, &str)> {
        self.listed.iter().flatten().map(|module| (module.class.as_str(), module.path.as_str()))
    }

    pub fn max_length(&self) -> Option<Stated<usize>> {
        self.transformer.as_ref().and_then(|(config, file)| Some((config.max_seq_length?, file.clone())))
    }

    pub fn lower_case(&self) -> Option<Stated<bool>> {
        self.transformer
            .as_ref()
            .and_then(|(config, file)| Some((config.do_lower_case.filter(|&it| it)?, file.clone())))
    }
}
