//! Limits on input sizes, all well above real use. docs/reference.md lists them.

use crate::util::{Failure, Result};

pub struct Limit {
    pub most: usize,
    what: &'static str,
}

const MIB: usize = 1 << 20;

pub const CASE_FILE: Limit = Limit { most: 1024 * MIB, what: "bytes in a file of requests or answers" };
/// A run is parsed as a stream, so it may be larger than a file that is read into memory.
pub const RUN_FILE: Limit = Limit { most: 16 * 1024 * MIB, what: "bytes in a run" };
pub const TOKENIZER_FILE: Limit = Limit { most: 256 * MIB, what: "bytes in a tokenizer" };
pub const SETTINGS_FILE: Limit = Limit { most: 16 * MIB, what: "bytes in a manifest, template or list" };
pub const ONNX_FILE: Limit = Limit { most: 2048 * MIB, what: "bytes in an ONNX graph" };
pub const LINE: Limit = Limit { most: 16 * MIB, what: "bytes in one request or reply" };
pub const ARRAY_FILE: Limit = Limit { most: 2048 * MIB, what: "bytes in a file of arrays, once unpacked" };
pub const ARRAY_ELEMENTS: Limit = Limit { most: 512 * MIB, what: "elements in an array" };
pub const ARRAY_REPLY: Limit = Limit { most: 1024 * MIB, what: "bytes in one reply of arrays" };
pub const IMAGE_FILE: Limit = Limit { most: 1024 * MIB, what: "bytes in an image" };
pub const IMAGE_PIXELS: Limit = Limit { most: 100_000_000, what: "pixels in an image" };
pub const ROWS: Limit = Limit { most: 1_000_000, what: "rows for --split" };
pub const NESTING: Limit = Limit { most: 100, what: "levels of nesting" };
pub const QUESTIONS: Limit = Limit { most: 1024, what: "questions in a request" };
pub const OPTIONS: Limit = Limit { most: 1024, what: "options in a question" };
pub const SEQUENCE_TOKENS: Limit = Limit { most: 262_144, what: "tokens in a sequence" };
pub const REQUEST_SEQUENCES: Limit = Limit { most: 16_384, what: "sequences for one request" };

impl Limit {
    pub fn admit(&self, size: usize) -> Result<()> {
        if size <= self.most {
            return Ok(());
        }
        let message = format!("over the limit of {} {}", self.most, self.what);
        Err(Failure::invalid(message, "split or shorten it; docs/reference.md lists the limits"))
    }
}
