//! A NoulXP 0.2 prompt: a layout per question type, a chat template and option rotation (sections 6.7 and 6.8).

use std::collections::{HashMap, HashSet};

use serde::Deserialize;

use super::plan::{Combine, Readout};
use super::standard::{fill, require};
use super::wording::{LazySequences, Wording, layout_for};
use crate::task::{Kind, NOUL_KEYS, Planned, Question, Read, Refusal, Sequence, Tokens};
use crate::util::Result;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Chat {
    template: String,
    #[serde(default)]
    system: String,
}

#[derive(Default, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case", deny_unknown_fields)]
enum Prior {
    #[default]
    None,
    ContentFree {
        probes: Vec<String>,
        strength: f64,
    },
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rotations {
    combine: Combine,
    prior: Prior,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TypedLayout {
    max_options: usize,
    labels: Vec<String>,
    head: String,
    option: String,
    separator: String,
    tail: String,
    #[serde(skip)]
    label_ids: Vec<u32>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Labels {
    #[default]
    Positional,
    Attached,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Rotate {
    #[default]
    None,
    Cyclic,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Listing {
    #[default]
    Request,
    Canonical,
    #[serde(untagged)]
    Keys([String; 2]),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TypeSpec {
    layouts: Vec<TypedLayout>,
    #[serde(default)]
    labels: Labels,
    #[serde(default)]
    rotate: Rotate,
    #[serde(default)]
    listing: Listing,
}

impl TypeSpec {
    fn bind(&mut self, kind: Kind, tokens: &Tokens) -> Result<()> {
        require(!self.layouts.is_empty(), "needs a layout")?;
        if let Listing::Keys(keys) = &self.listing {
            let both = NOUL_KEYS.iter().all(|key| keys.iter().any(|listed| listed == key));
            require(kind == Kind::Noul && both, "only noul can be listed by key, using \"false\" and \"true\"")?;
        }
        for layout in &mut self.layouts {
            let has_labels = (2..=layout.labels.len()).contains(&layout.max_options);
            require(has_labels, "a layout must allow at least 2 options, with a label for each")?;
            require(layout.option.matches("{label}").count() == 1, "a layout's option needs one {label}")?;
            layout.label_ids = tokens.label_ids(&layout.labels)?;
        }
        Ok(())
    }

    /// For each sequence, the option shown at each position.
    fn listings(&self, texts: &[String]) -> Vec<Vec<usize>> {
        let mut first: Vec<usize> = (0..texts.len()).collect();
        match &self.listing {
            Listing::Canonical => first.sort_by_key(|&option| &texts[option]),
            Listing::Keys([leading, _]) if leading == "true" => first.reverse(),
            Listing::Keys(_) | Listing::Request => {}
        }
        let shifts = if self.rotate == Rotate::Cyclic { first.len() } else { 1 };
        (0..shifts).map(|shift| [&first[shift..], &first[..shift]].concat()).collect()
    }
}

pub struct Typed {
    types: HashMap<Kind, TypeSpec>,
    chat: Chat,
    rotations: Rotations,
}

impl Typed {
    pub fn new(
        mut types: HashMap<Kind, TypeSpec>,
        chat: Option<Chat>,
        rotations: Rotations,
        tokens: &Tokens,
    ) -> Result<Self> {
        require(types.len() == Kind::ALL.len(), "types must include choice, score and noul")?;
        for (kind, spec) in &mut types {
            spec.bind(*kind, tokens).map_err(|failure| failure.at(format_args!("types.{kind}")))?;
        }
        let chat = chat.unwrap_or(Chat { template: "{user}".into(), system: String::new() });
        let is_valid = chat.template.matches("{user}").count() == 1 && chat.template.matches("{system}").count() <= 1;
        require(is_valid, "chat.template needs one {user} and at most one {system}")?;
        if let Prior::ContentFree { probes, strength } = &rotations.prior {
            let is_valid = !probes.is_empty() && (0.0..=1.0).contains(strength);
            require(is_valid, "rotations.prior needs probes and a strength from 0 to 1")?;
        }
        Ok(Self { types, chat, rotations })
    }

    pub fn label_ids(&self) -> Vec<u32> {
        self.types.values().flat_map(|spec| &spec.layouts).flat_map(|layout| layout.label_ids.clone()).collect()
    }

    pub fn plan<'a>(
        &'a self,
        wording: &Wording,
        question: &Question,
        context: &str,
        tokens: &'a Tokens,
        max_tokens: usize,
    ) -> Planned<(LazySequences<'a>, Readout)> {
        let spec = &self.types[&question.kind];
        let layout = layout_for(&spec.layouts, |layout| layout.max_options, question, question.options.len())?;
        let texts = wording.options.texts(question)?;
        if question.kind == Kind::Choice && texts.iter().collect::<HashSet<_>>().len() < texts.len() {
            return Err(Refusal::of(&question.id, "has two options with the same text").into());
        }
        let listings = spec.listings(&texts);
        let legend: String = listings[0].iter().map(|&option| texts[option].as_str()).collect();
        let head = fill(&layout.head, &[("instructions", wording.instructions.text(question)?), ("legend", &legend)]);
        let mut contexts = vec![context.to_owned()];
        let mut prior_strength = 0.0;
        if let Prior::ContentFree { probes, strength } = &self.rotations.prior {
            contexts.extend(probes.iter().map(|probe| wording.context(&probe.as_str().into())));
            prior_strength = *strength;
        }
        let readout = Readout::Rotated { listings: listings.clone(), combine: self.rotations.combine, prior_strength };
        let sequences = (0..listings.len() * contexts.len()).map(move |index| {
            let (listing, context) = (&listings[index / contexts.len()], &contexts[index % contexts.len()]);
            let label = |position: usize| if spec.labels == Labels::Attached { listing[position] } else { position };
            let line = |position| {
                fill(&layout.option, &[("label", &layout.labels[label(position)]), ("text", &texts[listing[position]])])
            };
            let lines = (0..listing.len()).map(line).collect::<Vec<_>>().join(&layout.separator);
            let user = format!("{context}{head}{lines}{}", layout.tail);
            let prompt = fill(&self.chat.template, &[("system", &self.chat.system), ("user", &user)]);
            let reads = (0..listing.len()).map(|position| layout.label_ids[label(position)]).collect();
            Ok(Sequence::new(tokens.encode_start(&prompt, max_tokens)?, Read::Labels(reads)))
        });
        Ok((Box::new(sequences), readout))
    }
}
