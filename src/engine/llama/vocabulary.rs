//! A GGUF's own vocabulary, splitting text as llama-server does.

use anyhow::ensure;
use llama_cpp_sys_2 as sys;

use crate::task::{Text, kept_lengths, piece_text, truncate};

#[derive(Clone, Copy)]
pub struct Vocabulary(*const sys::llama_vocab);

impl Vocabulary {
    /// # Safety
    /// The vocabulary lives as long as the worker.
    pub unsafe fn new(vocabulary: *const sys::llama_vocab) -> Self {
        Self(vocabulary)
    }

    pub fn size(self) -> u32 {
        // SAFETY: see `new`.
        unsafe { sys::llama_vocab_n_tokens(self.0) }.unsigned_abs()
    }

    /// `framed` adds the special tokens that the model has around a text.
    pub fn tokenize(self, text: &str, framed: bool) -> anyhow::Result<Vec<u32>> {
        let tokenize = |ids: &mut [u32]| {
            let (length, room) = (text.len() as i32, ids.len() as i32);
            // SAFETY: both lengths are those of the buffers.
            unsafe {
                sys::llama_tokenize(self.0, text.as_ptr().cast(), length, ids.as_mut_ptr().cast(), room, framed, true)
            }
        };
        // With too little room, it gives the negative of what it needs.
        let mut ids = vec![0; text.len() + 8];
        let mut count = tokenize(&mut ids);
        if count < 0 {
            ids.resize(count.unsigned_abs() as usize, 0);
            count = tokenize(&mut ids);
        }
        ensure!(count >= 0, "llama.cpp cannot split the text into tokens");
        ids.truncate(count as usize);
        Ok(ids)
    }

    pub fn encode(self, text: &Text, max_length: usize) -> anyhow::Result<Vec<u32>> {
        let ids = match text {
            Text::Prompt(prompt) => return Ok(self.tokenize(prompt, false)?.into_iter().take(max_length).collect()),
            Text::Single(text) => self.tokenize(text, true)?,
            Text::Pair(first, second) => self.pair(first, second, max_length)?,
        };
        truncate(ids, max_length, |text, special| self.tokenize(text, special))
    }

    fn pair(self, first: &str, second: &str, most: usize) -> anyhow::Result<Vec<u32>> {
        let id = |token: sys::llama_token| u32::try_from(token).ok();
        // SAFETY: see `new`.
        let (opening, closing, separator) = unsafe {
            let separator = id(sys::llama_vocab_sep(self.0));
            (
                id(sys::llama_vocab_bos(self.0)).filter(|_| sys::llama_vocab_get_add_bos(self.0)),
                id(sys::llama_vocab_eos(self.0)).or(separator).filter(|_| sys::llama_vocab_get_add_eos(self.0)),
                separator.filter(|_| sys::llama_vocab_get_add_sep(self.0)),
            )
        };
        let room = most.saturating_sub([opening, closing, separator, closing].into_iter().flatten().count());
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
