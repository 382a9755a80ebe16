//! A loaded GGUF model, as stored or upcast to F32, and its vocabulary.

use std::ffi::c_void;
use std::fs::File;
use std::os::fd::IntoRawFd;
use std::path::Path;
use std::ptr::NonNull;
use std::{io, ptr};

use anyhow::{Result, ensure};
use llama_cpp_sys_2 as sys;

use super::runtime::Llama;
use super::upcast::upcast;
use crate::engine::backend::Progress;
use crate::engine::protocol::{Conversion, GgufFile};
use crate::engine::system::c_path;
use crate::settings::Switch;
use crate::task::{Text, kept_lengths, piece_bytes, piece_text, truncate};
use crate::util::Failure;

/// Never freed: it lives as long as the worker.
pub struct LoadedModel {
    pointer: NonNull<sys::llama_model>,
    /// Its weights are as stored, and each matmul must dequantize them.
    pub dequantizes: bool,
}

// SAFETY: contexts only read a loaded model.
unsafe impl Sync for LoadedModel {}

impl LoadedModel {
    pub fn load(llama: &Llama, file: &GgufFile, progress: Progress) -> Result<Self> {
        unsafe extern "C" fn alive(_: f32, progress: *mut c_void) -> bool {
            // SAFETY: it points to `progress` below, which outlives the load.
            unsafe { (*progress.cast::<Progress>())(0, 1) };
            true
        }
        // An empty list keeps the GPU out of a CPU run altogether.
        let devices =
            Box::leak(Box::new([if llama.on_cpu() { ptr::null_mut() } else { llama.device }, ptr::null_mut()]));
        let dequantizes = file.conversion == Some(Conversion::AsNeeded);
        let parameters = sys::llama_model_params {
            use_extra_bufts: !dequantizes && llama.setup.settings.repack == Switch::On,
            devices: devices.as_mut_ptr(),
            n_gpu_layers: if llama.on_cpu() { 0 } else { llama.setup.settings.gpu_layers },
            progress_callback: Some(alive),
            progress_callback_user_data: ptr::from_ref(&progress).cast_mut().cast(),
            // SAFETY: it only returns a struct.
            ..unsafe { sys::llama_model_default_params() }
        };
        let model = match file.conversion {
            Some(Conversion::Copy) => Self::open_anonymous(upcast(file, progress)?, parameters)?,
            _ => Self::open(&file.path, parameters)?,
        };
        Ok(Self { pointer: model.ok_or_else(|| unloadable(&file.path))?, dequantizes })
    }

    pub fn vocabulary_only(path: &Path) -> Result<Self> {
        // SAFETY: it only returns a struct.
        let parameters = sys::llama_model_params { vocab_only: true, ..unsafe { sys::llama_model_default_params() } };
        Ok(Self { pointer: Self::open(path, parameters)?.ok_or_else(|| unloadable(path))?, dequantizes: false })
    }

    fn open(path: &Path, parameters: sys::llama_model_params) -> Result<Option<NonNull<sys::llama_model>>> {
        let path = c_path(path)?;
        // SAFETY: the path and all that the parameters point to outlive the call.
        Ok(NonNull::new(unsafe { sys::llama_model_load_from_file(path.as_ptr(), parameters) }))
    }

    /// Opens by file descriptor instead of `/dev/fd/N`, because on macOS every open of that path shares one offset.
    fn open_anonymous(file: File, parameters: sys::llama_model_params) -> Result<Option<NonNull<sys::llama_model>>> {
        // SAFETY: the stream takes the descriptor, and stays open as long as the worker.
        unsafe {
            let stream = libc::fdopen(file.into_raw_fd(), c"rb".as_ptr());
            ensure!(!stream.is_null(), io::Error::last_os_error());
            Ok(NonNull::new(sys::llama_model_load_from_file_ptr(stream.cast(), parameters)))
        }
    }

    pub fn pointer(&self) -> *mut sys::llama_model {
        self.pointer.as_ptr()
    }

    /// A recurrent model folds all earlier tokens into one state, which cannot be rolled back to a prefix.
    pub fn is_recurrent(&self) -> bool {
        // SAFETY: the model is loaded.
        unsafe { sys::llama_model_is_recurrent(self.pointer()) || sys::llama_model_is_hybrid(self.pointer()) }
    }

    pub fn vocabulary(&self) -> Vocabulary {
        // SAFETY: the model is loaded, owns its vocabulary, and is never freed.
        Vocabulary(unsafe { sys::llama_model_get_vocab(self.pointer()) })
    }

    /// The length of an embedding model's vectors.
    pub fn embedding_length(&self) -> usize {
        // SAFETY: the model is loaded.
        unsafe { sys::llama_model_n_embd_out(self.pointer()) }.unsigned_abs() as usize
    }
}

fn unloadable(path: &Path) -> Failure {
    let next = "check that the device has enough memory, and that this llama.cpp supports the architecture";
    Failure::could_not_run(format!("llama.cpp cannot load {}", path.display()), next)
}

/// Tokenizes text as llama-server does. The pointer stays valid because a model is never freed.
#[derive(Clone, Copy)]
pub struct Vocabulary(*const sys::llama_vocab);

impl Vocabulary {
    pub fn size(self) -> u32 {
        // SAFETY: the vocabulary is never freed.
        unsafe { sys::llama_vocab_n_tokens(self.0) }.unsigned_abs()
    }

    /// `add_special` adds the special tokens that the model expects around a text.
    pub fn tokenize(self, text: &str, add_special: bool) -> Result<Vec<u32>> {
        let tokenize = |ids: &mut [u32]| {
            let (length, room) = (text.len() as i32, ids.len() as i32);
            // SAFETY: both lengths are those of the buffers.
            unsafe {
                sys::llama_tokenize(
                    self.0,
                    text.as_ptr().cast(),
                    length,
                    ids.as_mut_ptr().cast(),
                    room,
                    add_special,
                    true,
                )
            }
        };
        // If the buffer is too small, llama.cpp returns the required size, negated.
        let mut ids = vec![0; text.len() + 8];
        let mut count = tokenize(&mut ids);
        if count < 0 {
            ids.resize(count.unsigned_abs() as usize, 0);
            count = tokenize(&mut ids);
        }
        ensure!(count >= 0, "llama.cpp cannot tokenize the text");
        ids.truncate(count as usize);
        Ok(ids)
    }

    pub fn encode(self, text: &Text, max_length: usize) -> Result<Vec<u32>> {
        let ids = match text {
            Text::Prompt(prompt) => return Ok(self.tokenize(prompt, false)?.into_iter().take(max_length).collect()),
            Text::ServedPrompt(prompt) => {
                let ids = self.tokenize(prompt, false)?;
                let opening = self.opening().filter(|bos| ids.first() != Some(bos));
                return Ok(opening.into_iter().chain(ids).take(max_length).collect());
            }
            Text::Templated { template, query, document } => {
                return self.templated(template, [query, document], max_length);
            }
            Text::Single(text) => self.tokenize(text, true)?,
            Text::Pair(first, second) => self.pair(first, second, max_length)?,
        };
        truncate(ids, max_length, |text, special| self.tokenize(text, special))
    }

    /// Fills in the template as llama-server does. If it is too long, the texts are truncated, and not the template.
    fn templated(self, template: &str, texts: [&str; 2], max_length: usize) -> Result<Vec<u32>> {
        let fill = |[query, document]: [&str; 2]| {
            let parts = template.split("{query}").map(|part| part.replace("{document}", document));
            self.tokenize(&Vec::from_iter(parts).join(query), false)
        };
        let mut ids = fill(texts)?;
        if ids.len() > max_length {
            let whole = [self.tokenize(texts[0], false)?, self.tokenize(texts[1], false)?];
            let around = fill(["a", "a"])?.len().saturating_sub(2 * self.tokenize("a", false)?.len());
            let kept = kept_lengths(whole.each_ref().map(Vec::len), max_length.saturating_sub(around));
            let start = |side: usize| {
                let bytes =
                    Vec::from_iter(whole[side][..kept[side]].iter().flat_map(|&id| piece_bytes(&self.piece(id))));
                if kept[side] == whole[side].len() {
                    texts[side].to_owned()
                } else {
                    String::from_utf8_lossy(&bytes).into_owned()
                }
            };
            ids = fill([&start(0), &start(1)])?;
            ids.truncate(max_length);
        }
        Ok(ids)
    }

    /// The BOS token, if the tokenizer adds it to a text.
    fn opening(self) -> Option<u32> {
        // SAFETY: the vocabulary is never freed.
        unsafe { u32::try_from(sys::llama_vocab_bos(self.0)).ok().filter(|_| sys::llama_vocab_get_add_bos(self.0)) }
    }

    fn pair(self, first: &str, second: &str, max_length: usize) -> Result<Vec<u32>> {
        let id = |token: sys::llama_token| u32::try_from(token).ok();
        // SAFETY: the vocabulary is never freed.
        let (opening, closing, separator) = unsafe {
            let separator = id(sys::llama_vocab_sep(self.0));
            (
                self.opening(),
                id(sys::llama_vocab_eos(self.0)).or(separator).filter(|_| sys::llama_vocab_get_add_eos(self.0)),
                separator.filter(|_| sys::llama_vocab_get_add_sep(self.0)),
            )
        };
        let room = max_length.saturating_sub([opening, closing, separator, closing].into_iter().flatten().count());
        let (mut first, mut second) = (self.tokenize(first, false)?, self.tokenize(second, false)?);
        let kept = kept_lengths([first.len(), second.len()], room);
        first.truncate(kept[0]);
        second.truncate(kept[1]);
        Ok(opening.into_iter().chain(first).chain(closing).chain(separator).chain(second).chain(closing).collect())
    }

    pub fn piece(self, id: u32) -> String {
        let mut bytes = [0u8; 256];
        if id >= self.size() {
            return String::new();
        }
        // SAFETY: the id is in the vocabulary, and the length is the buffer's.
        let length = unsafe { sys::llama_token_to_piece(self.0, id as i32, bytes.as_mut_ptr().cast(), 256, 0, true) };
        piece_text(&bytes[..length.max(0) as usize])
    }
}
