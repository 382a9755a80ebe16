//! GGUF tensor types, looked up in the linked ggml's type table so that we accept exactly the types that it does.
#![allow(unsafe_code)]

use std::ffi::CStr;

use llama_cpp_sys_2 as sys;

pub struct GgmlType {
    /// `F32`, `Q4_K` and so on.
    pub name: String,
    pub block_length: u64,
    pub block_bytes: u64,
}

impl GgmlType {
    pub fn numbered(number: u32) -> Option<Self> {
        // SAFETY: the number is within ggml's static table.
        let traits = (number < sys::GGML_TYPE_COUNT).then(|| unsafe { &*sys::ggml_get_type_traits(number) })?;
        // A removed type keeps its number, but has a block size of zero.
        let block_length = u64::try_from(traits.blck_size).ok().filter(|&length| length > 0)?;
        // SAFETY: each type that has a size has a static name.
        let name = unsafe { CStr::from_ptr(traits.type_name) }.to_string_lossy().to_uppercase();
        Some(Self { name, block_length, block_bytes: traits.type_size as u64 })
    }
}

#[cfg(test)]
mod tests {
    use super::GgmlType;

    #[test]
    fn every_type_of_ggml_has_its_size_and_a_removed_one_is_unknown() {
        let describe =
            |number| GgmlType::numbered(number).map(|it| format!("{} {}/{}", it.name, it.block_bytes, it.block_length));
        let known = [12, 15, 20, 27, 28, 30].map(|number| describe(number).unwrap());
        assert_eq!(known, ["Q4_K 144/256", "Q8_K 292/256", "IQ4_NL 18/32", "I64 8/1", "F64 8/1", "BF16 2/1"]);
        assert_eq!([4, 31, 1000].map(describe), [None, None, None]);
    }
}
