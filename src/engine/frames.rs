//! How the parent process and its worker exchange a message: a frame of JSON, then a frame of raw bytes for each array.

use std::io::{self, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::task::arrays::Array;

pub trait Message: Serialize + DeserializeOwned {
    /// The arrays in the message, whose bytes are not part of its JSON.
    fn arrays(&mut self) -> Vec<&mut Array>;

    /// The pieces to write, in order. Each frame follows its 64-bit length.
    fn into_frames(mut self) -> serde_json::Result<Vec<Vec<u8>>> {
        let json = serde_json::to_vec(&self)?;
        let frames = [json].into_iter().chain(self.arrays().into_iter().map(|array| std::mem::take(&mut array.bytes)));
        Ok(frames.flat_map(|frame| [(frame.len() as u64).to_le_bytes().to_vec(), frame]).collect())
    }

    /// `None` if the first frame is not such a message.
    fn from_frames<E>(json: &[u8], mut next_frame: impl FnMut() -> Result<Vec<u8>, E>) -> Result<Option<Self>, E> {
        let Ok(mut message) = serde_json::from_slice::<Self>(json) else { return Ok(None) };
        for array in message.arrays() {
            array.bytes = next_frame()?;
        }
        Ok(Some(message))
    }
}

pub fn read_frame(mut source: impl Read) -> io::Result<Vec<u8>> {
    let (mut length, mut frame) = ([0; 8], Vec::new());
    source.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    frame.try_reserve_exact(length as usize)?;
    match source.take(length).read_to_end(&mut frame)? as u64 {
        read if read == length => Ok(frame),
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}
