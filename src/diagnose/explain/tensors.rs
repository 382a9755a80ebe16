//! Which tensors differ from the reference's, or from the original's.

use crate::gate::{ChangedTensor, Gate};
use crate::model::Model;
use crate::run::Digests;
use crate::util::{count, some_of};

/// `None` where there is nothing to compare them with.
pub fn changed(gate: &Gate, original: Option<&Model>) -> Option<Vec<ChangedTensor>> {
    let model = gate.model.filter(|_| gate.target.local().is_some())?;
    let before: Digests = match original {
        Some(original) => original.digests().ok()?,
        None => Some(gate.reference.run.tensors.clone()).filter(|tensors| !tensors.is_empty())?,
    };
    let now = model.digests().ok()?;
    // Two formats name their tensors differently.
    now.keys().find(|name| before.contains_key(*name))?;
    let names = now.keys().chain(before.keys().filter(|name| !now.contains_key(*name)));
    let change = |name: &String| {
        let (was, is) = (before.get(name), now.get(name));
        let same = was.zip(is).is_some_and(|(was, is)| was.sha256 == is.sha256 && was.element == is.element);
        (!same).then(|| ChangedTensor {
            name: name.clone(),
            layer: is.or(was).and_then(|tensor| tensor.layer),
            was: was.map(|tensor| tensor.element.clone()),
            is: is.map(|tensor| tensor.element.clone()),
        })
    };
    Some(names.filter_map(change).collect())
}

pub fn describe(changed: &[ChangedTensor]) -> String {
    let name = |it: &ChangedTensor| it.layer.map_or(it.name.clone(), |layer| format!("{} (layer {layer})", it.name));
    match changed {
        [] => "every tensor is the same, so the graph or the metadata has changed".to_owned(),
        _ => format!("{} changed: {}", count(changed.len(), "tensor"), some_of(changed.iter().map(name), 3)),
    }
}
