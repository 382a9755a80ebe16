//! Decides from its inputs whether a node may run on the CPU in a GPU run. Both runtimes use this rule.

use super::Role;

/// What a tensor's values depend on. If a node has several inputs, the last of these variants wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// The request, shapes and small constants.
    Inputs,
    /// llama.cpp's embedding lookup, and no other weights.
    Embeddings,
    Weights,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    /// A matmul, a convolution or attention.
    Matmul,
    /// `Shape` or `Size`, which pass on none of their input's values.
    ReadsShape,
    /// llama.cpp keeps the embedding table on the CPU by design. The table is not counted among the inputs.
    EmbeddingLookup,
    /// Scaling, padding or a view.
    Adjusts,
    Other,
}

/// A node's role, and the source of its outputs.
pub fn classify(operation: Operation, inputs: impl IntoIterator<Item = Source>) -> (Role, Source) {
    match (operation, inputs.into_iter().max().unwrap_or(Source::Inputs)) {
        // Rotary embeddings multiply positions by frequencies, and the result still depends only on positions.
        (Operation::Matmul, Source::Inputs) => (Role::Work, Source::Inputs),
        (Operation::EmbeddingLookup, Source::Inputs) | (Operation::Adjusts, Source::Embeddings) => {
            (Role::Lookup, Source::Embeddings)
        }
        (Operation::ReadsShape, _) | (_, Source::Inputs) => (Role::Shape, Source::Inputs),
        _ => (Role::Work, Source::Weights),
    }
}

#[cfg(test)]
mod tests {
    use super::Operation::*;
    use super::Source::*;
    use super::*;

    #[test]
    fn a_matmul_is_work_even_with_no_weights() {
        assert_eq!(classify(Matmul, [Inputs, Inputs]), (Role::Work, Inputs));
        assert_eq!(classify(Matmul, [Embeddings, Inputs]), (Role::Work, Weights));
    }

    #[test]
    fn the_flow_stops_at_a_shape() {
        assert_eq!(classify(ReadsShape, [Weights]), (Role::Shape, Inputs));
        assert_eq!(classify(Other, [Inputs, Weights]), (Role::Work, Weights));
    }

    #[test]
    fn only_scaling_and_padding_count_as_part_of_the_lookup() {
        assert_eq!(classify(EmbeddingLookup, [Inputs]), (Role::Lookup, Embeddings));
        assert_eq!(classify(Adjusts, [Embeddings, Inputs]), (Role::Lookup, Embeddings));
        assert_eq!(classify(Adjusts, [Embeddings, Weights]), (Role::Work, Weights));
        assert_eq!(classify(Other, [Embeddings]), (Role::Work, Weights));
        assert_eq!(classify(EmbeddingLookup, [Weights]), (Role::Work, Weights));
    }
}
