//! Describes how the worker should load a model, and checks that this host has enough memory and disk space.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use indicatif::HumanBytes;
use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

use super::batching::Batching;
use crate::engine::protocol::{Conversion, GgufFile, ModelFile, OnnxFile, Setup};
use crate::engine::system::address_space_limit;
use crate::model::weights::{Graph, Signature};
use crate::model::{Model, Weights};
use crate::settings::{Decoding, Device, Precision, Reading, Shapes, WeightWidth};
use crate::util::{Failure, Result, notice};

/// An F32 copy costs about as much time as it saves in this many forward passes.
const PASSES_WORTH_A_COPY: usize = 50;

/// `passes` is about how many forward passes the run will make.
pub fn model_file(
    model: &Model,
    setup: &Setup,
    batching: Batching,
    precision: Option<Precision>,
    passes: usize,
) -> Result<ModelFile> {
    let (path, settings) = (model.weights_path.clone(), &setup.settings);
    let upcast_size = upcast_size(model, setup);
    let conversion = upcast_size.map(|size| conversion(size, &setup.device, passes));
    // On a device, some of the operators that dequantize would fall back to the CPU.
    let is_reference =
        precision == Some(Precision::Float32) && settings.weights == WeightWidth::F32 && setup.device == Device::Cpu;
    // Weights that go to a GPU do not stay in host memory.
    if setup.device == Device::Cpu {
        let stored = model.weights_files().iter().flat_map(std::fs::metadata).map(|file| file.len()).sum();
        check_memory(stored)?;
    }
    if settings.activations == WeightWidth::F32 && !model.weights.can_bypass_quantization() {
        let message = "--set activations=f32 is only for a graph with DynamicQuantizeLinear and MatMulInteger nodes";
        return Err(Failure::usage(message, "remove that setting"));
    }
    if model.arrays().is_some() && settings.shapes == Shapes::Fixed {
        return Err(Failure::usage(
            "--set shapes=fixed pads tokens, and this graph takes arrays",
            "remove that setting",
        ));
    }
    upcast_size.filter(|_| conversion == Some(Conversion::Copy)).map_or(Ok(()), check_disk)?;
    Ok(match &model.weights {
        Weights::Onnx { graph, signature, padding, with_past } => {
            let file = |path: &PathBuf, graph: &Graph, signature: &Signature| OnnxFile {
                path: path.clone(),
                external: graph.external.keys().cloned().collect(),
                signature: signature.clone(),
                padding: *padding,
                fixed_shapes: batching.fixed_shapes,
                may_stack: batching.may_stack,
                has_branches: graph.has_branches,
                raise_accuracy: graph.asks_for_int8 && settings.weights == WeightWidth::F32,
                bypass_quantization: graph.can_bypass_quantization && settings.activations == WeightWidth::F32,
                dequantize: (graph.has_block_matmuls && is_reference).then(|| graph.tensors.clone()),
                roles: graph.roles.clone(),
                with_past: None,
            };
            let with_past = with_past.as_ref().map(|it| file(&it.path, &it.graph, &it.signature).into());
            ModelFile::Onnx(Box::new(OnnxFile { with_past, ..file(&path, graph, signature) }))
        }
        Weights::Torch(checkpoint) => ModelFile::Checkpoint(checkpoint.loader.clone()),
        Weights::Gguf { decoding, later_shards, .. } => {
            let reading = settings.reading;
            if model.profile().is_none() && matches!(reading, Reading::Guarded | Reading::Shared) {
                let message = format!(
                    "--set reading={reading} works only for decision models, which need only a sequence's last logits"
                );
                return Err(Failure::usage(message, "remove that setting"));
            }
            if let Decoding::WholeSequences(length) = decoding
                && settings.ubatch < *length
            {
                let message = format!("this model needs each text, up to {length} tokens, in one micro-batch");
                return Err(Failure::usage(message, "remove --set ubatch, or lower --max-length"));
            }
            let has_long_rope = model.weights.has_long_rope();
            ModelFile::Gguf(GgufFile { path, later_shards: later_shards.clone(), conversion, has_long_rope })
        }
    })
}

/// The size of the GGUF's F32 copy, if these settings need one.
fn upcast_size(model: &Model, setup: &Setup) -> Option<u64> {
    let Weights::Gguf { header, .. } = &model.weights else { return None };
    let is_low_precision = header.tensors.iter().any(|tensor| tensor.is_low_precision());
    (setup.settings.weights == WeightWidth::F32 && is_low_precision).then(|| header.upcast_size())
}

/// Both ways give the same answers. A copy may take half of what is free, which leaves room for the run itself.
fn conversion(copy_size: u64, device: &Device, passes: usize) -> Conversion {
    let has_room = || {
        let disk = fs4::available_space(std::env::temp_dir()).unwrap_or(0);
        memory_limits().into_iter().flatten().map(|(free, _)| free).chain([disk]).all(|free| copy_size < free / 2)
    };
    if *device != Device::Cpu || (passes > PASSES_WORTH_A_COPY && has_room()) {
        Conversion::Copy
    } else {
        Conversion::AsNeeded
    }
}

/// `weights` is their size as stored. The runtime needs some more memory, but how much is not known in advance.
fn check_memory(weights: u64) -> Result<()> {
    let Some((free, limit)) = memory_limits().into_iter().flatten().min().filter(|(free, _)| *free < weights) else {
        return Ok(());
    };
    let message =
        format!("the weights need {} of memory, but {limit} leaves only {}", HumanBytes(weights), HumanBytes(free));
    Err(Failure::could_not_run(message, "add memory, or stop other processes that use it"))
}

/// The bytes available under each limit. The page cache counts as free, since the kernel can reclaim it.
fn memory_limits() -> [Option<(u64, &'static str)>; 3] {
    let system = System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::everything()));
    let mut system = system.ok();
    let host = system.as_ref().map(|it| it.available_memory() + it.free_swap()).filter(|&free| free > 0);
    let container = system.as_mut().and_then(|system| {
        let this = sysinfo::get_current_pid().ok()?;
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[this]), false, ProcessRefreshKind::nothing());
        let limits = system.process(this)?.cgroup_limits()?;
        Some(limits.total_memory.saturating_sub(limits.rss) + limits.free_swap)
    });
    [
        host.zip(Some("this host")),
        container.zip(Some("this container's limit")),
        address_space_limit().zip(Some("`ulimit -v`")),
    ]
}

/// Checks that there is room for the F32 copy of a GGUF.
fn check_disk(needed: u64) -> Result<()> {
    let folder = std::env::temp_dir();
    let need = format!("converting the weights to F32 needs {} in {}", HumanBytes(needed), folder.display());
    if let Some(free) = fs4::available_space(&folder).ok().filter(|&free| free < needed) {
        let message = format!("{need}, which has only {} free", HumanBytes(free));
        return Err(Failure::could_not_run(message, "set TMPDIR to a folder with more free space"));
    }
    // Print the notice only once, because `sweep` and `explain` load a model many times.
    static ANNOUNCED: AtomicU64 = AtomicU64::new(0);
    if ANNOUNCED.swap(needed, Ordering::Relaxed) != needed {
        notice(need);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_that_does_not_fit_is_not_made_on_the_cpu() {
        let is_copy = |size, device| conversion(size, &device, 1000) == Conversion::Copy;
        assert!(is_copy(1 << 20, Device::Cpu) && !is_copy(1 << 50, Device::Cpu) && is_copy(1 << 50, Device::Cuda(0)));
    }
}
