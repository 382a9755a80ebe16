//! A GGUF model in memory, as it is stored or widened to F32.

use std::ffi::c_void;
use std::fs::File;
use std::os::fd::IntoRawFd;
use std::path::Path;
use std::ptr::NonNull;
use std::{io, ptr};

use anyhow::ensure;
use llama_cpp_sys_2 as sys;

use super::runtime::Llama;
use super::vocabulary::Vocabulary;
use super::widen::upcast;
use crate::engine::backend::Progress;
use crate::engine::protocol::GgufFile;
use crate::engine::system::c_path;
use crate::util::Failure;

/// Never freed: it lives as long as the worker.
pub struct LoadedModel(NonNull<sys::llama_model>);

// SAFETY: contexts only read a loaded model.
unsafe impl Sync for LoadedModel {}

impl LoadedModel {
    pub fn load(llama: &Llama, file: &GgufFile, progress: Progress) -> anyhow::Result<Self> {
        unsafe extern "C" fn alive(_: f32, progress: *mut c_void) -> bool {
            // SAFETY: it points to `progress` below, which outlives the load.
            unsafe { (*progress.cast::<Progress>())(0, 1) };
            true
        }
        // An empty list keeps the GPU out of a CPU run altogether.
        let devices =
            Box::leak(Box::new([if llama.on_cpu() { ptr::null_mut() } else { llama.device }, ptr::null_mut()]));
        let parameters = sys::llama_model_params {
            devices: devices.as_mut_ptr(),
            n_gpu_layers: if llama.on_cpu() { 0 } else { llama.setup.settings.gpu_layers },
            progress_callback: Some(alive),
            progress_callback_user_data: ptr::from_ref(&progress).cast_mut().cast(),
            // SAFETY: it only returns a struct.
            ..unsafe { sys::llama_model_default_params() }
        };
        let model = match file.upcast {
            true => Self::open_nameless(upcast(file, progress)?, parameters)?,
            false => Self::open(&file.path, parameters)?,
        };
        model.ok_or_else(|| unloadable(&file.path).into())
    }

    pub fn vocabulary_only(path: &Path) -> anyhow::Result<Self> {
        // SAFETY: it only returns a struct.
        let parameters = sys::llama_model_params { vocab_only: true, ..unsafe { sys::llama_model_default_params() } };
        Self::open(path, parameters)?.ok_or_else(|| unloadable(path).into())
    }

    fn open(path: &Path, parameters: sys::llama_model_params) -> anyhow::Result<Option<Self>> {
        let path = c_path(path)?;
        // SAFETY: the path and all that the parameters point to outlive the call.
        Ok(NonNull::new(unsafe { sys::llama_model_load_from_file(path.as_ptr(), parameters) }).map(Self))
    }

    /// By its descriptor, and not as `/dev/fd/N`: on macOS, every open of that path shares one offset.
    fn open_nameless(file: File, parameters: sys::llama_model_params) -> anyhow::Result<Option<Self>> {
        // SAFETY: the stream takes the descriptor, and stays open as long as the worker.
        unsafe {
            let stream = libc::fdopen(file.into_raw_fd(), c"rb".as_ptr());
            ensure!(!stream.is_null(), io::Error::last_os_error());
            Ok(NonNull::new(sys::llama_model_load_from_file_ptr(stream.cast(), parameters)).map(Self))
        }
    }

    pub fn pointer(&self) -> *mut sys::llama_model {
        self.0.as_ptr()
    }

    /// Such a model folds its past into one state, which cannot be cut back to a prefix.
    pub fn is_recurrent(&self) -> bool {
        // SAFETY: the model is loaded.
        unsafe { sys::llama_model_is_recurrent(self.pointer()) || sys::llama_model_is_hybrid(self.pointer()) }
    }

    pub fn vocabulary(&self) -> Vocabulary {
        // SAFETY: the model is loaded, owns its vocabulary, and is never freed.
        unsafe { Vocabulary::new(sys::llama_model_get_vocab(self.pointer())) }
    }

    /// The length of an embedder's vectors.
    pub fn embedding_length(&self) -> usize {
        // SAFETY: the model is loaded.
        unsafe { sys::llama_model_n_embd_out(self.pointer()) }.unsigned_abs() as usize
    }
}

fn unloadable(path: &Path) -> Failure {
    Failure::could_not_run(
        format!("llama.cpp cannot load {}", path.display()),
        "check that the device has the memory for it, and that this llama.cpp knows its architecture",
    )
}
