//! Token ids spell the text, so `--redact` enciphers them. The key is the request itself, which it leaves out: a
//! plain hash of an id would fall to trying each of the vocabulary.

use sha2::{Digest, Sha256};

use super::answer::CaseResult;
use crate::task::Values;
use crate::task::case::Request;

const ROUNDS: [u8; 4] = [0, 1, 2, 3];

#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Hide,
    Reveal,
}

/// Two runs of one request hide their ids alike, and so still compare.
pub fn convert(result: &mut CaseResult, request: &Request, way: Way) {
    let key = Sha256::digest(format!("token ids of {}", request.json().dumps()));
    for (place, answer) in result.answers.values_mut().enumerate() {
        let convert = |id: u32| permute(&key, place as u32, id, way);
        answer.token = answer.token.map(convert);
        if let Values::Top(list) = &mut answer.values {
            let entry = |(id, p): (String, f64)| (id.parse().map_or(id, |id| convert(id).to_string()), p);
            *list = list.drain(..).map(entry).collect();
        }
    }
}

/// A Feistel network, with another permutation at each place, so that a repeated token does not show.
fn permute(key: &[u8], place: u32, id: u32, way: Way) -> u32 {
    let round = |(left, right): (u16, u16), number: u8| {
        let digest = Sha256::digest([key, &place.to_le_bytes(), &right.to_le_bytes(), &[number]].concat());
        (right, left ^ u16::from_le_bytes([digest[0], digest[1]]))
    };
    let halves = ((id >> 16) as u16, id as u16);
    let (left, right) = match way {
        Way::Hide => ROUNDS.into_iter().fold(halves, round),
        Way::Reveal => ROUNDS.into_iter().rev().fold(halves, round),
    };
    u32::from(right) << 16 | u32::from(left)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_comes_back_and_is_hidden_otherwise_at_each_place_and_under_each_key() {
        for id in [0, 1, 49_151, 262_143, u32::MAX] {
            let hidden = permute(b"key", 7, id, Way::Hide);
            assert_eq!(permute(b"key", 7, hidden, Way::Reveal), id);
            assert!(![id, permute(b"key", 8, id, Way::Hide), permute(b"other", 7, id, Way::Hide)].contains(&hidden));
        }
    }
}
