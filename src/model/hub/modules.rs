//! The sentence-transformers config files: the modules that follow the transformer, and the max sequence length.

use clap::ValueEnum;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::layout::Layout;
use crate::model::detection::Stated;
use crate::task::Pooling;
use crate::util::{Failure, Result};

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

#[derive(Default, Deserialize)]
struct Transformer {
    max_seq_length: Option<usize>,
    do_lower_case: Option<bool>,
}

pub struct Modules {
    listed: Option<Vec<Module>>,
    pooling: Option<Stated<Map<String, Value>>>,
    transformer: Transformer,
    /// The default prompt, which is prepended to every text unless the caller picks another.
    pub prompt: String,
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
        let transformer = layout.read("transformer config", "sentence_bert_config.json")?.unwrap_or_default();
        let own: Value = layout.read("prompts", "config_sentence_transformers.json")?.unwrap_or_default();
        let prompt = own["default_prompt_name"].as_str().and_then(|name| own["prompts"][name].as_str());
        Ok(Self { listed, pooling, transformer, prompt: prompt.unwrap_or_default().to_owned() })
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
        let skips_prompt = !self.prompt.is_empty() && config.get("include_prompt").is_some_and(|it| it == false);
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
        self.listed.as_ref().map(|_| (self.kinds().any(|kind| kind == "Normalize"), "modules.json".to_owned()))
    }

    /// The first module that only the graph can apply, such as `Dense`, which has its own weights.
    pub fn extra_module(&self) -> Option<&str> {
        self.kinds().skip(1).find(|kind| !["Pooling", "Normalize", "Dropout"].contains(kind))
    }

    pub fn max_length(&self) -> Option<Stated<usize>> {
        Some((self.transformer.max_seq_length?, "sentence_bert_config.json".into()))
    }

    pub fn lower_cases(&self) -> bool {
        self.transformer.do_lower_case == Some(true)
    }
}
