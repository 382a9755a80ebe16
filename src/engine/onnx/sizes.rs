//! Measures the size of each node's outputs, which decides how many of them one traced session can expose.

use std::collections::HashMap;

use anyhow::Result;
use ort::session::Session;

use super::session;
use crate::model::weights::Node;

/// The runtime frees no output until the pass ends, so a session exposes about this many bytes, or as many as the
/// largest tensor has, which any pass must hold.
const EXPOSED_BYTES: usize = 256 << 20;

/// Bytes by node name. The default knows no size.
#[derive(Default)]
pub struct OutputSizes(HashMap<String, usize>);

impl OutputSizes {
    /// `session` has run the pass with profiling on, and with no optimization, so that its nodes are the file's.
    pub fn of(session: &mut Session) -> Result<Self> {
        Ok(Self(session::end_profile(session)?.iter().filter_map(|event| event.output_bytes()).collect()))
    }

    /// How many of the first `nodes` fit one session. One always does.
    pub fn fitting(&self, nodes: &[Node]) -> usize {
        let largest = self.0.values().copied().max().unwrap_or(EXPOSED_BYTES / 8);
        let mut bytes = 0;
        let fits = |node: &&Node| {
            bytes += self.0.get(&node.name).unwrap_or(&largest);
            bytes <= EXPOSED_BYTES.max(largest)
        };
        nodes.iter().take_while(fits).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_holds_the_budget_or_the_largest_tensor() {
        let nodes = ["a", "b", "c", "unknown", "a"].map(|name| Node { name: name.into(), ..Node::default() });
        let fitting = |megabytes: [usize; 3]| {
            let sizes =
                OutputSizes(nodes.iter().zip(megabytes).map(|(it, size)| (it.name.clone(), size << 20)).collect());
            sizes.fitting(&nodes)
        };
        assert_eq!(
            [[1, 1, 1], [100, 100, 100], [1, 1, 200], [600, 1, 1], [300, 300, 600]].map(fitting),
            [5, 2, 3, 1, 2]
        );
    }
}
