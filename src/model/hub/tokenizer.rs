//! A folder's tokenizer, as transformers builds it from tokenizer.json and the files beside it.
//!
//! Some keys override tokenizer.json, but only in some versions of transformers, and never in a server that reads
//! tokenizer.json alone. Where the two disagree there is no single right tokenization, so the folder is refused.

use std::collections::BTreeMap;
use std::path::PathBuf;

use indexmap::IndexMap;
use serde_json::{Map, Value};
use tokenizers::AddedToken;

use super::config::Config;
use super::layout::Layout;
use crate::model::detection::Stated;
use crate::task::{TextTokenizer, Tokens};
use crate::util::{Failure, Result, files, limits};

/// A tokenizer with no limit has a `model_max_length` of 1e30.
const NO_LIMIT: f64 = 1e9;
/// The tokenizer classes, or model types, that rebuild BERT's normalizer from their own keys.
const LIKE_BERT: [&str; 13] = [
    "bert",
    "convbert",
    "distilbert",
    "electra",
    "funnel",
    "layoutlm",
    "layoutlmv2",
    "lxmert",
    "mobilebert",
    "mpnet",
    "roformer",
    "splinter",
    "squeezebert",
];
/// Those that rebuild the post-processor from `add_bos_token` and `add_eos_token`, with the former's default.
const LIKE_LLAMA: [(&str, bool); 8] = [
    ("llama", true),
    ("codellama", true),
    ("mistral", true),
    ("mixtral", true),
    ("phi3", true),
    ("gemma", true),
    ("cohere", true),
    ("gptneox", false),
];
/// Those that load tokenizer.json as it is.
const GENERIC: [&str; 2] = ["pretrained", "tokenizersbackend"];

pub struct TokenizerFiles {
    pub path: PathBuf,
    /// From tokenizer_config.json, and from the older files that transformers merges into it.
    keys: Map<String, Value>,
    /// From `--tokenizer`, in a folder that has no tokenizer files of its own.
    stands_alone: bool,
}

/// A token is written as its text, or as an object that holds it.
fn content(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

impl TokenizerFiles {
    pub fn read(layout: &mut Layout, path: PathBuf, is_from_flag: bool) -> Result<Self> {
        let keys: Option<Map<String, Value>> = layout.read("tokenizer config", "tokenizer_config.json")?;
        let (stands_alone, mut keys) = (is_from_flag && keys.is_none(), keys.unwrap_or_default());
        if !keys.contains_key("added_tokens_decoder") {
            keys.extend(layout.read::<Map<_, _>>("special tokens", "special_tokens_map.json")?.unwrap_or_default());
            let ids: BTreeMap<String, u32> = layout.read("added tokens", "added_tokens.json")?.unwrap_or_default();
            let by_id = ids.into_iter().map(|(text, id)| (id.to_string(), Value::from(text)));
            keys.insert("added_tokens_decoder".into(), by_id.collect());
        }
        if keys.get("tokenizer_class").and_then(Value::as_str).is_some_and(|class| class.contains("LlamaTokenizer")) {
            for (key, default) in [("bos_token", "<s>"), ("eos_token", "</s>")] {
                keys.entry(key).or_insert(default.into());
            }
        }
        Ok(Self { path, keys, stands_alone })
    }

    fn key(&self, name: &str) -> &Value {
        self.keys.get(name).unwrap_or(&Value::Null)
    }

    pub fn has_own_code(&self) -> bool {
        !self.key("auto_map").is_null()
    }

    pub fn pads_left(&self) -> bool {
        self.key("padding_side") == "left"
    }

    /// The id of a special token, if the keys list it.
    pub fn listed_id(&self, name: &str) -> Option<u32> {
        let mut listed = self.key("added_tokens_decoder").as_object()?.iter();
        listed.find(|(_, token)| content(token).is_some_and(|it| Some(it) == content(self.key(name))))?.0.parse().ok()
    }

    pub fn max_length(&self) -> Option<Stated<usize>> {
        let length = self.keys.get("model_max_length").unwrap_or(self.key("max_len")).as_f64();
        Some((length.filter(|&length| length < NO_LIMIT)? as usize, "tokenizer_config.json".into()))
    }

    /// The key is either one template or a list of named templates.
    pub fn chat_template(&self) -> Option<&str> {
        let key = self.key("chat_template");
        key.as_str().or_else(|| key.as_array()?.iter().find(|it| it["name"] == "default")?["template"].as_str())
    }

    /// `bos_token`, `eos_token` and so on.
    pub fn special_tokens(&self) -> BTreeMap<String, String> {
        let all = self.keys.iter().chain(self.key("extra_special_tokens").as_object().into_iter().flatten());
        let named = all.filter(|(name, _)| name.ends_with("_token"));
        named.filter_map(|(name, token)| Some((name.clone(), content(token)?.to_owned()))).collect()
    }

    pub fn load(&self, config: &Config, max_length: usize, lower_cases: bool) -> Result<TextTokenizer> {
        let at_file = |failure: Failure| failure.at(self.path.display());
        let mut tokens = Tokens::parse(&files::read_text(&self.path, &limits::TOKENIZER_FILE)?).map_err(at_file)?;
        if self.key("fast_tokenizer_files").as_array().is_some_and(|files| !files.is_empty()) {
            let message = "tokenizer_config.json has fast_tokenizer_files, which driftgate does not apply";
            return Err(Failure::invalid(
                message,
                "copy the file that you serve to tokenizer.json, and remove that key",
            ));
        }
        self.add_tokens(&mut tokens).map_err(at_file)?;
        if !self.stands_alone {
            self.check_agreement(&tokens, config).map_err(at_file)?;
        }
        if lower_cases {
            tokens.lower_case().map_err(at_file)?;
        }
        tokens.split_special_tokens(self.key("split_special_tokens") == true);
        tokens.pads_left = self.key("padding_side").as_str().map_or(tokens.pads_left, |side| side == "left");
        let keeps_end = self.key("truncation_side").as_str().map_or(tokens.truncates_left, |side| side == "left");
        let takes_types =
            self.key("model_input_names").as_array().is_none_or(|names| names.contains(&"token_type_ids".into()));
        let has_type_ids = takes_types && config.type_vocab_size.is_none_or(|size| size > 1);
        TextTokenizer::new(tokens, max_length, keeps_end, has_type_ids).map_err(at_file)
    }

    fn add_tokens(&self, tokens: &mut Tokens) -> Result<()> {
        let listed = self.key("added_tokens_decoder").as_object().into_iter().flatten();
        let by_id: BTreeMap<u32, &Value> = listed.filter_map(|(id, token)| Some((id.parse().ok()?, token))).collect();
        let lists = ["additional_special_tokens", "extra_special_tokens"].map(|name| self.key(name).as_array());
        let unnamed = lists.into_iter().flatten().flatten().filter_map(content).map(str::to_owned);
        let special = Vec::from_iter(self.special_tokens().into_values().chain(unnamed));
        let (known, mut added) = (tokens.added(), IndexMap::new());
        for (text, token) in by_id.into_values().filter_map(|token| Some((content(token)?, token))) {
            let is = |name: &str, default| token[name].as_bool().unwrap_or(default);
            let is_special = is("special", false) || special.iter().any(|it| it == text);
            let described = AddedToken::from(text, is_special).normalized(is("normalized", !is_special));
            let described =
                described.lstrip(is("lstrip", false)).rstrip(is("rstrip", false)).single_word(is("single_word", false));
            // A bare text says nothing against what tokenizer.json has for that token.
            if token.is_object() || !known.contains_key(text) {
                added.insert(text, described);
            }
        }
        for text in special.iter().filter(|text| !known.contains_key(*text)) {
            added.entry(text).or_insert(AddedToken::from(text, true));
        }
        tokens.add(added.into_values().filter(|token| known.get(&token.content) != Some(token)).collect())
    }

    /// The tokenizer's class, or else the model's type, as in `LIKE_BERT`.
    fn family(&self, config: &Config) -> String {
        let class = self.key("tokenizer_class").as_str().or(config.tokenizer_class.as_deref());
        let of_model = || config.model_type.trim_end_matches("_text").replace(['_', '-'], "");
        class.map_or_else(of_model, |class| class.trim_end_matches("Fast").trim_end_matches("Tokenizer").to_lowercase())
    }

    fn check_agreement(&self, tokens: &Tokens, config: &Config) -> Result<()> {
        let (family, shape) = (self.family(config), tokens.shape()?);
        let is_like_bert = LIKE_BERT.contains(&family.as_str());
        let of_family =
            LIKE_LLAMA.iter().find(|(name, _)| family.trim_end_matches(char::is_numeric) == *name || family == *name);
        // transformers 5 leaves out the keys that it no longer reads, so their defaults in version 4 say nothing.
        let has_defaults = !self.keys.contains_key("backend");
        let flag =
            |key: &str, default: Option<bool>, found: bool| self.compare(key, default.map(Value::from), found.into());
        let token = |key: &str, found: &Option<String>| {
            found.clone().map_or(Ok(()), |found| self.compare(key, None, found.into()))
        };

        if shape.normalizer["type"] == "BertNormalizer" && !GENERIC.contains(&family.as_str()) {
            let (is, default) = (|name: &str| shape.normalizer[name].as_bool(), is_like_bert.then_some(true));
            let lower_cases = is("lowercase") == Some(true);
            flag("do_lower_case", default, lower_cases)?;
            flag("strip_accents", default.map(|_| lower_cases), is("strip_accents").unwrap_or(lower_cases))?;
            flag("tokenize_chinese_chars", default, is("handle_chinese_chars") == Some(true))?;
        }
        if is_like_bert {
            token("cls_token", &shape.opening)
                .and(token("sep_token", &shape.closing))
                .and(token("unk_token", &shape.unknown))?;
        }
        if of_family.is_some() || self.has_own_code() {
            let default = of_family.map(|(_, adds_bos)| *adds_bos).filter(|_| has_defaults);
            flag("add_bos_token", default, shape.opening.is_some())?;
            flag("add_eos_token", default.map(|_| false), shape.closing.is_some())?;
        }
        if of_family.is_some() {
            token("bos_token", &shape.opening).and(token("eos_token", &shape.closing))?;
        }
        let inner = shape.pre_tokenizer["pretokenizers"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|_| !GENERIC.contains(&family.as_str()));
        for (step, default) in
            [(&shape.pre_tokenizer, has_defaults.then_some(false))].into_iter().chain(inner.map(|it| (it, None)))
        {
            match step["type"].as_str() {
                Some("ByteLevel") => flag("add_prefix_space", default, step["add_prefix_space"] == true)?,
                Some("Metaspace") if of_family.is_some() || family == "t5" => {
                    flag("add_prefix_space", None, step["prepend_scheme"] != "never")?
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// `default` is what transformers takes if the key is missing, and `found` is what tokenizer.json does.
    fn compare(&self, key: &str, default: Option<Value>, found: Value) -> Result<()> {
        let stated = Some(content(self.key(key)).map_or(self.key(key).clone(), Value::from)).filter(|it| !it.is_null());
        let says = match (stated, default) {
            (Some(stated), _) if stated != found => format!("tokenizer_config.json has {key} = {stated}"),
            (None, Some(default)) if default != found => {
                format!("tokenizer_config.json has no {key}, so transformers takes {default}")
            }
            _ => return Ok(()),
        };
        let message = format!("{says}, but this file has {found}: transformers and a server may tokenize differently");
        let next = "correct the file that is wrong, or load the tokenizer with transformers and call save_pretrained";
        Err(Failure::invalid(message, next))
    }
}
