//! Ordering rows so that each continues from the one before, and choosing the rows that guard it.

use super::Sequence;

/// A lone token takes other kernels than a run of them, so a few are always read again.
pub const SHORTEST_TAIL: usize = 4;
const ROWS_PER_GUARD: usize = 48;

/// How much of `held` a row can keep.
pub fn reusable(held: &[u32], ids: &[u32]) -> usize {
    held.iter().zip(ids).take_while(|(a, b)| a == b).count().min(ids.len().saturating_sub(SHORTEST_TAIL))
}

/// The tokens to decode if these rows are read in turn.
pub fn cost(chain: &[&Sequence]) -> usize {
    let saved: usize = chain.windows(2).map(|pair| reusable(&pair[0].ids, &pair[1].ids)).sum();
    chain.iter().map(|row| row.ids.len()).sum::<usize>() - saved
}

/// Cuts sorted rows where neighbours share little more than all rows do, so that lanes can take chains apart.
pub fn chains<'a>(sorted: &[&'a Sequence]) -> Vec<Vec<&'a Sequence>> {
    let common = sorted.first().zip(sorted.last()).map_or(0, |(first, last)| reusable(&first.ids, &last.ids));
    sorted.chunk_by(|a, b| reusable(&a.ids, &b.ids) > common + 2 * SHORTEST_TAIL).map(<[_]>::to_vec).collect()
}

/// Rows that do continue from another, spread from short to long.
pub fn guards<'a>(chains: &[Vec<&'a Sequence>]) -> Vec<&'a Sequence> {
    let mut continued: Vec<&Sequence> = chains.iter().flat_map(|chain| chain[1..].iter().copied()).collect();
    if continued.is_empty() {
        continued = chains.iter().flatten().copied().collect();
    }
    continued.sort_by_key(|row| row.ids.len());
    let count = (continued.len() / ROWS_PER_GUARD + 1).max(2).min(continued.len());
    (0..count).map(|index| continued[(2 * index + 1) * continued.len() / (2 * count)]).collect()
}
