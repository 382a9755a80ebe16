//! Refusing at once a run that this host has no memory or disk for.

use std::sync::atomic::{AtomicU64, Ordering};

use indicatif::HumanBytes;
use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

use crate::engine::system::address_space_limit;
use crate::util::{Failure, Result, notice};

/// `weights` is their size as they will be loaded. The runtime needs some more, which cannot be told beforehand.
pub fn check_memory(weights: u64, widened: bool) -> Result<()> {
    let Some((free, limit)) = memory_limits().into_iter().flatten().min().filter(|(free, _)| *free < weights) else {
        return Ok(());
    };
    let (what, next) = match widened {
        true => (
            "the weights, widened to F32,",
            "give it more memory, or record on a larger host and copy the reference here",
        ),
        false => ("the weights", "give it more memory, or stop what else is using it"),
    };
    let message = format!("{what} need {} of memory, and {limit} leaves {}", HumanBytes(weights), HumanBytes(free));
    Err(Failure::could_not_run(message, next))
}

/// The bytes that each limit leaves. Cached files count as free, since the system gives them up.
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

/// For the widened copy of a GGUF.
pub fn check_disk(needed: u64) -> Result<()> {
    let folder = std::env::temp_dir();
    let need = format!("widening the weights to F32 needs {} in {}", HumanBytes(needed), folder.display());
    if let Some(free) = fs4::available_space(&folder).ok().filter(|&free| free < needed) {
        return Err(Failure::could_not_run(
            format!("{need}, which has {}", HumanBytes(free)),
            "set TMPDIR to a folder with more room",
        ));
    }
    // `sweep` and `explain` load a model many times.
    static TOLD: AtomicU64 = AtomicU64::new(0);
    if TOLD.swap(needed, Ordering::Relaxed) != needed {
        notice(need);
    }
    Ok(())
}
