//! A GGUF's own vocabulary, splitting text as llama-server does.

use anyhow::ensure;
use llama_cpp_sys_2 as sys;

use crate::task::{Text, cut_pair, piece_text};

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

    /// Cut to `most` tokens as transformers cuts: the special ones stay, and the longer of a pair gives way first.
    pub fn encode(self, text: &Text, most: usize) -> anyhow::Result<Vec<u32>> {
        let (mut ids, closing) = match text {
            Text::Prompt(prompt) => (self.tokenize(prompt, false)?, None),
            Text::Single(text) => {
                let mut ids = self.tokenize(text, true)?;
                let closing = self.tokenize("a", true)?.last() != self.tokenize("a", false)?.last();
                let closing = if closing { ids.pop() } else { None };
                (ids, closing)
            }
            Text::Pair(first, second) => self.pair(first, second, most)?,
        };
        ids.truncate(most.saturating_sub(closing.iter().len()));
        Ok(ids.into_iter().chain(closing).collect())
    }

    /// With its closing token apart.
    fn pair(self, first: &str, second: &str, most: usize) -> anyhow::Result<(Vec<u32>, Option<u32>)> {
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
        let kept = cut_pair([first.len(), second.len()], room);
        first.truncate(kept[0]);
        second.truncate(kept[1]);
        Ok((opening.into_iter().chain(first).chain(closing).chain(separator).chain(second).collect(), closing))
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
