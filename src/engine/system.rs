//! The few system calls that the standard library does not provide.

use std::ffi::{CStr, CString, c_void};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub fn kill_group(leader: u32) {
    // SAFETY: kill takes no pointers. The leader is our own child, which has its own process group.
    unsafe { libc::kill(-(leader as libc::pid_t), libc::SIGKILL) };
}

/// Rust aborts when memory runs out. A caller should still get one of our exit codes.
pub fn exit_on_abort(code: u8) {
    const MESSAGE: &[u8] = b"driftgate aborted, probably out of memory: give it more memory or smaller requests\n";
    // SAFETY: the handler calls only write and _exit, which are async-signal-safe.
    let _ = unsafe {
        signal_hook::low_level::register(libc::SIGABRT, move || {
            libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
            libc::_exit(code.into())
        })
    };
}

/// The `ulimit -v` limit of each process, in bytes.
pub fn address_space_limit() -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: getrlimit only fills `limit`.
    let known = unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limit) } == 0;
    (known && limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}

/// Reserves stdout for the protocol, and redirects anything that libraries print to stderr.
pub(super) fn take_stdout() -> io::Result<File> {
    let private = io::stdout().as_fd().try_clone_to_owned()?;
    // SAFETY: both descriptors are open for the life of the process.
    if unsafe { libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(private.into())
}

/// Exits without running destructors, because the runtimes' can hang or crash while another thread computes.
pub(super) fn exit_now() -> ! {
    // SAFETY: _exit has no preconditions.
    unsafe { libc::_exit(0) }
}

/// This process's peak resident memory, in bytes.
pub(super) fn peak_memory() -> Option<u64> {
    if cfg!(target_os = "macos") {
        // SAFETY: all zeros is a valid `rusage`, and getrusage only fills it.
        return unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            (libc::getrusage(libc::RUSAGE_SELF, &mut usage) == 0).then_some(usage.ru_maxrss.unsigned_abs())
        };
    }
    // On Linux, `getrusage` would include the parent's peak.
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(1024 * status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<u64>().ok()?)
}

/// The file that the loader mapped at `address`.
pub(super) fn file_at(address: *const c_void) -> Option<String> {
    // SAFETY: dladdr only fills `info`, whose name then lives as long as the library.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut info) != 0).then(|| text(info.dli_fname))
    }
}

/// # Safety
/// `pointer` is null or a C string.
pub(super) unsafe fn text(pointer: *const libc::c_char) -> String {
    if pointer.is_null() { String::new() } else { unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned() }
}

pub(super) fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

/// Opens a shared library. libloading keeps the loader's message in the error's source, so print it with `{:#}`.
pub(super) fn open_library(path: impl AsRef<std::ffi::OsStr>) -> anyhow::Result<libloading::Library> {
    // SAFETY: only runtimes and drivers are opened, and only in the worker, whose crash the parent process reports.
    Ok(unsafe { libloading::Library::new(path.as_ref()) }?)
}
