//! Decides what to feed each input of an ONNX graph, from its name and type, and which output to read.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::onnx::{Form, Graph, Port};
use super::onnx_proto::{BFLOAT16, BOOL, DOUBLE, FLOAT, FLOAT16, INT32, INT64, UINT8};
use crate::task::arrays::Dimension;
use crate::util::{Failure, Result, some_of};

/// A decision graph's five inputs and its output (section 5.4 of the NoulXP specification).
pub const STANDARD_NAMES: [&str; 6] =
    ["input_ids", "attention_mask", "marker_positions", "marker_mask", "question_type", "option_logits"];
pub const OPENJEVX_NAMES: [&str; 6] = ["input_ids", "attention_mask", "marker_pos", "marker_mask", "qtype", "logits"];
const FLOATS: [i32; 4] = [FLOAT, FLOAT16, BFLOAT16, DOUBLE];

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Feed {
    Ids,
    Mask,
    Types,
    Positions,
    Markers,
    MarkerMask,
    QuestionType,
    /// A decoder's KV cache input, which is empty except while decoding.
    Cache,
    /// The `use_cache_branch` input of a merged decoder.
    UsesCache,
    /// For how many of the last tokens a decoder computes logits.
    LogitsToKeep,
}

/// The meaning of an input axis. `Rows` is the batch axis.
#[derive(Clone, Copy)]
pub enum Axis {
    Rows,
    Tokens,
    Options,
}

/// How sequences are padded in a batch.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Padding {
    /// `None` if no server could pad for this model, because it has no padding token or no attention mask input.
    pub id: Option<u32>,
    pub max_tokens: usize,
    pub max_options: usize,
    /// RoBERTa and related models start their position ids after the padding token's id.
    pub first_position: usize,
    pub is_on_the_left: bool,
    /// A decoder generates from the end of a batch, so only a batch of several is padded on the left.
    pub only_in_batches: bool,
}

impl Padding {
    pub fn for_batch_of(self, sequences: usize) -> Self {
        Self { is_on_the_left: self.is_on_the_left && (sequences > 1 || !self.only_in_batches), ..self }
    }

    /// Where a sequence's own tokens are, once it is padded to `padded` tokens.
    pub fn span(self, length: usize, padded: usize) -> Range<usize> {
        if self.is_on_the_left { padded - length..padded } else { 0..length }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Signature {
    pub inputs: Vec<(Port, Feed)>,
    pub output: Port,
    /// The other outputs that a client may read, if they are tensors of numbers.
    pub others: Vec<Port>,
    /// The outputs that hold the KV cache, each with the input that takes it back.
    pub cache: Vec<(String, String)>,
}

impl Signature {
    pub fn of_decisions(graph: &Graph, [names @ .., output]: [&str; 6]) -> Result<Self> {
        let feeds = [Feed::Ids, Feed::Mask, Feed::Markers, Feed::MarkerMask, Feed::QuestionType];
        let port =
            |name: &str, element| Port { name: name.into(), element, dimensions: Vec::new(), form: Form::Unshaped };
        let wanted = names.into_iter().zip([INT64, INT64, INT64, BOOL, INT64]).map(|(name, it)| port(name, it));
        let listed = |ports: &[Port]| {
            let mut ports: Vec<String> = ports.iter().map(Port::to_string).collect();
            ports.sort();
            ports.join(", ")
        };
        let wrong = |problem: String| Failure::invalid(problem, "export the graph again with that signature");
        let (found, wanted) = (listed(&graph.inputs), listed(&wanted.collect::<Vec<_>>()));
        if found != wanted {
            return Err(wrong(format!("the graph's inputs are {found}; expected {wanted}")));
        }
        let found = graph.outputs.iter().find(|found| found.name == output && found.element == FLOAT);
        let output = found.ok_or_else(|| wrong(format!("the graph has no output {}", port(output, FLOAT))))?.clone();
        let fed = |input: &Port| Some((input.clone(), feeds[names.iter().position(|name| *name == input.name)?]));
        Ok(Self {
            inputs: graph.inputs.iter().filter_map(fed).collect(),
            output,
            others: Vec::new(),
            cache: Vec::new(),
        })
    }

    /// `cache_shape` is the number of KV heads and their size, where the configuration has them.
    pub fn of_text(graph: &Graph, output: &Port, cache_shape: [Option<usize>; 2]) -> Result<Self> {
        let fed = |input: &Port| {
            let known = FLOATS.contains(&input.element) || [INT64, INT32, UINT8, BOOL].contains(&input.element);
            let Some(feed) = feed(&input.name).filter(|_| known) else {
                let message = format!("the graph has an unsupported input: {input}");
                let next = "export it with only input_ids, attention_mask, token_type_ids and position_ids, \
                            or run the model's own code with --command";
                return Err(Failure::invalid(message, next));
            };
            let mut port = input.clone();
            if let (Feed::Cache, [_, heads, _, head_size]) = (feed, &mut port.dimensions[..]) {
                for (dimension, length) in [heads, head_size].into_iter().zip(cache_shape) {
                    if let (Dimension::Varying(_), Some(length)) = (&dimension, length) {
                        *dimension = Dimension::Fixed(length);
                    }
                }
            }
            Ok((port, feed))
        };
        let as_input =
            |port: &Port| Some((port.name.clone(), format!("past_key_values.{}", port.name.strip_prefix("present.")?)));
        let cache = graph.outputs.iter().filter_map(as_input).collect();
        let is_numeric = |port: &&Port| FLOATS.contains(&port.element) || [INT64, INT32, BOOL].contains(&port.element);
        let others =
            graph.served_outputs().filter(is_numeric).filter(|port| port.name != output.name).cloned().collect();
        let signature = Self {
            inputs: graph.inputs.iter().map(fed).collect::<Result<_>>()?,
            output: output.clone(),
            others,
            cache,
        };
        match signature.port(Feed::Ids) {
            Some(_) => Ok(signature),
            None => Err(Failure::invalid("the graph has no input_ids input", "use a model that takes text")),
        }
    }

    /// Each request brings its own inputs, and every output is read.
    pub fn of_tensors(graph: &Graph) -> Self {
        let (output, others) = graph.outputs.split_first().expect("a graph without outputs is refused");
        Self { inputs: Vec::new(), output: output.clone(), others: others.to_vec(), cache: Vec::new() }
    }

    pub fn output_names(&self) -> Vec<&str> {
        [&self.output].into_iter().chain(&self.others).map(|port| port.name.as_str()).collect()
    }

    pub fn port(&self, wanted: Feed) -> Option<&Port> {
        self.inputs.iter().find_map(|(port, feed)| (*feed == wanted).then_some(port))
    }

    /// The sequence length, if the graph fixes it.
    pub fn fixed_tokens(&self) -> Option<usize> {
        self.port(Feed::Ids)?.fixed_length(1)
    }

    /// Whether the second axis of `port` is the token axis, by its symbolic name.
    pub fn is_by_token(&self, port: &Port) -> bool {
        matches!(port.dimensions.get(1), Some(Dimension::Varying(Some(name))) if matches!(self.axes().get(name.as_str()), Some(Axis::Tokens)))
    }

    /// Whether `first`, which may be the same graph, gives all of the KV cache that this graph takes.
    pub fn can_continue(&self, first: &Self) -> bool {
        let mut taken = self.inputs.iter().filter(|(_, feed)| *feed == Feed::Cache);
        taken.all(|(port, _)| [self, first].iter().all(|it| it.cache.iter().any(|(_, input)| *input == port.name)))
    }

    pub fn takes_batches(&self) -> bool {
        self.port(Feed::Ids).is_some_and(|ids| ids.fixed_length(0).is_none())
    }

    /// The dynamic axes, by symbolic name.
    pub fn axes(&self) -> BTreeMap<&str, Axis> {
        let mut axes = BTreeMap::new();
        for (port, feed) in &self.inputs {
            let counted: &[Axis] = match feed {
                Feed::Ids | Feed::Mask | Feed::Types | Feed::Positions => &[Axis::Rows, Axis::Tokens],
                Feed::Markers | Feed::MarkerMask => &[Axis::Rows, Axis::Options],
                Feed::QuestionType | Feed::Cache | Feed::UsesCache => &[Axis::Rows],
                Feed::LogitsToKeep => &[],
            };
            for (dimension, axis) in port.dimensions.iter().zip(counted) {
                if let Dimension::Varying(Some(name)) = dimension {
                    axes.insert(name.as_str(), *axis);
                }
            }
        }
        axes
    }
}

fn feed(name: &str) -> Option<Feed> {
    Some(match name {
        "input_ids" | "input_word_ids" => Feed::Ids,
        "attention_mask" | "input_mask" => Feed::Mask,
        "token_type_ids" | "segment_ids" | "input_type_ids" => Feed::Types,
        "position_ids" => Feed::Positions,
        "use_cache_branch" => Feed::UsesCache,
        "num_logits_to_keep" | "logits_to_keep" => Feed::LogitsToKeep,
        _ if name.starts_with("past_key_values.") => Feed::Cache,
        _ => return None,
    })
}

impl Graph {
    pub fn takes_tokens(&self) -> bool {
        self.inputs.iter().any(|input| feed(&input.name) == Some(Feed::Ids))
    }

    /// Finds an output in `names`, or else the only one with `rank` dimensions. An output with no shape fits any rank.
    pub fn output(&self, names: &[&str], rank: usize) -> Option<&Port> {
        let fitting = |port: &&Port| {
            let scores_alone = rank == 2 && port.dimensions.len() == 1;
            FLOATS.contains(&port.element) && ([0, rank].contains(&port.dimensions.len()) || scores_alone)
        };
        let fitting: Vec<&Port> = self.outputs.iter().filter(fitting).collect();
        let named = names.iter().find_map(|name| fitting.iter().find(|port| port.name == *name));
        named.or(fitting.first().filter(|_| fitting.len() == 1)).copied()
    }

    /// Every output but the KV cache, which only the runtime reads.
    pub fn served_outputs(&self) -> impl Iterator<Item = &Port> {
        self.outputs.iter().filter(|port| !port.name.starts_with("present"))
    }

    pub fn missing_output(&self, wanted: &str) -> Failure {
        let message = format!("the graph outputs {}, but this task needs {wanted}", some_of(&self.outputs, 4));
        Failure::invalid(message, "export it with the head for this task, or pass the right --task")
    }
}
