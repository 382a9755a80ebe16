//! Orders sequences so that each can reuse the KV cache of the previous one, and picks a sample to verify that reuse.

use super::Sequence;

/// A single token uses different kernels than several do, so at least this many tokens are always decoded.
pub const SHORTEST_TAIL: usize = 4;
const SEQUENCES_PER_GUARD: usize = 48;

/// How many of the `cached` tokens a sequence can reuse.
pub fn reusable(cached: &[u32], ids: &[u32]) -> usize {
    cached.iter().zip(ids).take_while(|(a, b)| a == b).count().min(ids.len().saturating_sub(SHORTEST_TAIL))
}

/// The number of tokens to decode if these sequences run in order.
pub fn cost(chain: &[&Sequence]) -> usize {
    let saved: usize = chain.windows(2).map(|pair| reusable(&pair[0].ids, &pair[1].ids)).sum();
    chain.iter().map(|it| it.ids.len()).sum::<usize>() - saved
}

/// Splits sorted sequences where neighbours share little beyond the common prefix, so that chains can run in parallel.
pub fn chains<'a>(sorted: &[&'a Sequence]) -> Vec<Vec<&'a Sequence>> {
    let common = sorted.first().zip(sorted.last()).map_or(0, |(first, last)| reusable(&first.ids, &last.ids));
    sorted.chunk_by(|a, b| reusable(&a.ids, &b.ids) > common + 2 * SHORTEST_TAIL).map(<[_]>::to_vec).collect()
}

/// A sample of the sequences that reuse a prefix, from short to long, to check against a run from an empty KV cache.
pub fn guards<'a>(chains: &[Vec<&'a Sequence>]) -> Vec<&'a Sequence> {
    let mut continued: Vec<&Sequence> = chains.iter().flat_map(|chain| chain[1..].iter().copied()).collect();
    if continued.is_empty() {
        continued = chains.iter().flatten().copied().collect();
    }
    continued.sort_by_key(|it| it.ids.len());
    let count = (continued.len() / SEQUENCES_PER_GUARD + 1).max(2).min(continued.len());
    (0..count).map(|index| continued[(2 * index + 1) * continued.len() / (2 * count)]).collect()
}
