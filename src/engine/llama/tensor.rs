//! A safe view of a tensor in a graph that ggml has allocated.

use std::ptr;

use llama_cpp_sys_2 as sys;

use super::dequantizing::original_op;
use crate::engine::system::text;
use crate::run::{CPU, buffer_device};

#[derive(Clone, Copy)]
pub struct Tensor<'a>(&'a sys::ggml_tensor);

impl<'a> Tensor<'a> {
    /// # Safety
    /// The tensor's inputs, theirs, and all their buffers live as long as it does.
    pub unsafe fn new(tensor: &'a sys::ggml_tensor) -> Self {
        Self(tensor)
    }

    pub fn address(self) -> usize {
        ptr::from_ref(self.0).addr()
    }

    pub fn name(self) -> String {
        // SAFETY: ggml keeps the name terminated.
        unsafe { text(self.0.name.as_ptr()) }
    }

    pub fn op(self) -> sys::ggml_op {
        original_op(self.0).unwrap_or(self.0.op)
    }

    /// Whether this is a matmul that computes in float32, whatever the type of its weights.
    pub fn dequantizes(self) -> bool {
        original_op(self.0).is_some()
    }

    pub fn op_name(self) -> String {
        // SAFETY: it returns a static string.
        unsafe { text(sys::ggml_op_name(self.op())) }
    }

    /// Like `op_name`, but distinguishes between activation functions.
    pub fn function_name(self) -> String {
        // SAFETY: it returns a static string.
        if self.dequantizes() { self.op_name() } else { unsafe { text(sys::ggml_op_desc(self.0)) } }
    }

    pub fn inputs(self) -> impl Iterator<Item = Self> {
        // SAFETY: see `new`.
        self.0.src.iter().filter_map(|input| unsafe { input.as_ref() }).map(Self)
    }

    pub fn element(self) -> sys::ggml_type {
        self.0.type_
    }

    pub fn lengths(self) -> [i64; 4] {
        self.0.ne
    }

    /// Each row starts where the one before it ends.
    pub fn has_packed_rows(self) -> bool {
        // SAFETY: both only look up a valid type.
        let (block, row) =
            unsafe { (sys::ggml_type_size(self.0.type_), sys::ggml_row_size(self.0.type_, self.0.ne[0])) };
        self.0.nb[..2] == [block, row]
    }

    /// Copies the values from the device, if they are contiguous F32. Call this only after the tensor is computed.
    pub fn floats(self) -> Option<Vec<f32>> {
        // SAFETY: see `new`; and the vector has room for the bytes of a contiguous tensor.
        unsafe {
            if self.0.type_ != sys::GGML_TYPE_F32 || self.0.data.is_null() || !sys::ggml_is_contiguous(self.0) {
                return None;
            }
            let mut values = vec![0f32; sys::ggml_nelements(self.0) as usize];
            sys::ggml_backend_tensor_get(self.0, values.as_mut_ptr().cast(), 0, size_of_val(&values[..]));
            Some(values)
        }
    }

    pub fn is_graph_input(self) -> bool {
        self.0.flags & sys::GGML_TENSOR_FLAG_INPUT as i32 != 0
    }

    pub fn is_computed(self) -> bool {
        self.0.flags & sys::GGML_TENSOR_FLAG_COMPUTE as i32 != 0
    }

    pub fn device(self) -> String {
        if self.0.buffer.is_null() {
            return "an unknown device".to_owned();
        }
        // SAFETY: see `new`.
        buffer_device(&unsafe { text(sys::ggml_backend_buffer_name(self.0.buffer)) }).to_owned()
    }

    /// If this tensor is one of the model's weights: its name, and the device that holds it.
    pub fn as_weights(self) -> Option<(String, String)> {
        let name = self.name();
        // A layer left on the CPU still computes on the GPU, from copies named like `CUDA0#blk.0.attn_q.weight#0`.
        if let Some(original) = name.split('#').nth(1) {
            let is_weights = original.ends_with(".weight") || original.ends_with(".bias");
            return is_weights.then(|| (original.to_owned(), CPU.to_owned()));
        }
        // SAFETY: see `new`.
        let held = !self.0.buffer.is_null()
            && unsafe { sys::ggml_backend_buffer_get_usage(self.0.buffer) } == sys::GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
        held.then(|| (name, self.device()))
    }
}
