//! Watching every node of llama.cpp's graphs, and the weights that each one reads.

use std::collections::HashSet;
use std::ffi::c_void;

use llama_cpp_sys_2 as sys;

use crate::engine::system::text;
use crate::placement::{CPU, Role, Sighting, buffer_device};

/// These only rename memory.
const VIEWS: [sys::ggml_op; 5] =
    [sys::GGML_OP_NONE, sys::GGML_OP_VIEW, sys::GGML_OP_RESHAPE, sys::GGML_OP_PERMUTE, sys::GGML_OP_TRANSPOSE];

/// `cb_eval`. It answers false, so that llama.cpp copies nothing back and computes as it would unwatched.
///
/// # Safety
/// `node` is an allocated tensor, and `sightings` a `HashSet<Sighting>` that nothing else is using.
pub unsafe extern "C" fn observe(node: *mut sys::ggml_tensor, _ask: bool, sightings: *mut c_void) -> bool {
    let (node, sightings) = unsafe { (&*node, &mut *sightings.cast::<HashSet<Sighting>>()) };
    // A graph also holds branches that this batch does not take, wherever the scheduler left them.
    if VIEWS.contains(&node.op) || node.flags & sys::GGML_TENSOR_FLAG_COMPUTE as i32 == 0 {
        return false;
    }
    let weights: Vec<(String, String)> =
        node.src.iter().filter_map(|&source| weights(unsafe { source.as_ref() }?)).collect();
    let op = unsafe { text(sys::ggml_op_name(node.op)) };
    let lookup = node.op == sys::GGML_OP_GET_ROWS && weights.iter().any(|(name, _)| name.contains("_embd"));
    if !lookup {
        sightings.extend(weights.into_iter().map(|(name, device)| Sighting {
            device,
            role: Role::Weights,
            op: op.clone(),
            name,
        }));
    }
    let role = if lookup { Role::Lookup } else { Role::Work };
    sightings.insert(Sighting { device: device(node), role, op, name: name(node) });
    false
}

/// A weight's name and the device that holds it.
fn weights(source: &sys::ggml_tensor) -> Option<(String, String)> {
    let name = name(source);
    // A layer left on the CPU still computes on the GPU, from copies that are named like `CUDA0#blk.0.attn_q.weight#0`.
    if let Some(original) = name.split('#').nth(1) {
        return [".weight", ".bias"]
            .iter()
            .any(|end| original.ends_with(end))
            .then(|| (original.to_owned(), CPU.to_owned()));
    }
    // SAFETY: the buffer is live while its tensor is.
    let held = !source.buffer.is_null()
        && unsafe { sys::ggml_backend_buffer_get_usage(source.buffer) } == sys::GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
    held.then(|| (name, device(source)))
}

fn name(tensor: &sys::ggml_tensor) -> String {
    // SAFETY: ggml keeps the name terminated.
    unsafe { text(tensor.name.as_ptr()) }
}

fn device(tensor: &sys::ggml_tensor) -> String {
    if tensor.buffer.is_null() {
        return "an unknown device".to_owned();
    }
    // SAFETY: the buffer is live while its tensor is.
    buffer_device(&unsafe { text(sys::ggml_backend_buffer_name(tensor.buffer)) }).to_owned()
}
