//! Detects ggml nodes that compute in fewer than 32 bits even at `--precision exact`. A backend picks its kernel by the
//! operands' types and shapes, so one self-test cannot cover a whole model. These rules follow ggml's source.

use llama_cpp_sys_2 as sys;

use super::backends;
use super::tensor::Tensor;
use crate::engine::protocol::ReducedPrecision;
use crate::model::weights::GgmlType;
use crate::settings::{CUDA_OWN_KERNEL_TOKENS, Device};

/// Up to this many tokens, Vulkan uses its matrix-vector kernel, which keeps its operands' types.
const VULKAN_VECTOR_TOKENS: i64 = 8;
/// Up to this many tokens, the CUDA backend uses its own kernel for a mixture-of-experts matmul.
const CUDA_EXPERT_KERNEL_TOKENS: i64 = 512;

/// The properties that determine a matmul's kernel.
#[derive(Clone, Copy)]
struct Matmul {
    /// The type of the first operand: the weights, or the KV cache.
    element: sys::ggml_type,
    tokens: i64,
    /// Whether there is one matmul per attention head.
    per_head: bool,
    of_experts: bool,
    /// Whether the rows of both operands are contiguous.
    packed: bool,
}

pub fn reduced_precision(node: Tensor, device: &Device) -> Option<ReducedPrecision> {
    if *device == Device::Cpu && ["GELU", "GEGLU", "GELU_QUICK", "GEGLU_QUICK"].contains(&node.function_name().as_str())
    {
        return Some(ReducedPrecision::GeluTable);
    }
    let mut inputs = node.inputs();
    let (first, second) = (inputs.next()?, inputs.next()?);
    match node.op() {
        sys::GGML_OP_FLASH_ATTN_EXT => Some(ReducedPrecision::FlashAttention),
        sys::GGML_OP_SET_ROWS if is_reduced_cache(node) => Some(ReducedPrecision::Cache),
        op @ (sys::GGML_OP_MUL_MAT | sys::GGML_OP_MUL_MAT_ID) => {
            let ([_, columns, heads, sequences], of_experts) = (second.lengths(), op == sys::GGML_OP_MUL_MAT_ID);
            let matmul = Matmul {
                element: if node.dequantizes() { sys::GGML_TYPE_F32 } else { first.element() },
                tokens: if of_experts { heads } else { columns },
                per_head: !of_experts && heads * sequences > 1,
                of_experts,
                packed: first.has_packed_rows() && second.has_packed_rows(),
            };
            if is_reduced_cache(first) { Some(ReducedPrecision::Cache) } else { matmul.reduced_precision(device) }
        }
        _ => None,
    }
}

fn is_reduced_cache(tensor: Tensor) -> bool {
    tensor.element() != sys::GGML_TYPE_F32 && tensor.name().starts_with("cache_")
}

impl Matmul {
    fn reduced_precision(self, device: &Device) -> Option<ReducedPrecision> {
        let for_weights = || Some(ReducedPrecision::Weights(GgmlType::numbered(self.element)?.name));
        let vulkan_vector = self.tokens == 1 || (self.tokens <= VULKAN_VECTOR_TOKENS && !self.per_head);
        let cuda_max = if self.of_experts { CUDA_EXPERT_KERNEL_TOKENS } else { CUDA_OWN_KERNEL_TOKENS.into() };
        let cuda_own_from = |min| (min..=cuda_max).contains(&self.tokens);
        match (device, self.element) {
            (Device::Vulkan(_), sys::GGML_TYPE_F32 | sys::GGML_TYPE_F16 | sys::GGML_TYPE_BF16) if vulkan_vector => None,
            // ggml_vk_mul_mat_q_f16 copies an operand that is not packed to F16, whatever the device can do.
            (Device::Vulkan(_), sys::GGML_TYPE_F32 | sys::GGML_TYPE_F16) => {
                (!self.packed).then_some(ReducedPrecision::VulkanAttention)
            }
            (Device::Cuda(_), sys::GGML_TYPE_F32) => cuda_own_from(4).then_some(ReducedPrecision::CudaFewTokens),
            (Device::Cuda(_), sys::GGML_TYPE_BF16) => cuda_own_from(2).then_some(ReducedPrecision::CudaFewTokens),
            (Device::Cuda(_), sys::GGML_TYPE_F16) => cuda_own_from(1).then_some(ReducedPrecision::CudaHalfSums),
            (Device::Cpu, sys::GGML_TYPE_F16) if backends::has_half_arithmetic() => Some(ReducedPrecision::ArmHalfSums),
            (_, sys::GGML_TYPE_F32) => None,
            _ => for_weights(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matmul(element: sys::ggml_type, tokens: i64) -> Matmul {
        Matmul { element, tokens, per_head: false, of_experts: false, packed: true }
    }

    #[test]
    fn cuda_is_exact_for_one_token_and_for_many() {
        let reduced = |element, tokens| matmul(element, tokens).reduced_precision(&Device::Cuda(0));
        let few = || Some(ReducedPrecision::CudaFewTokens);
        assert_eq!([3, 4, 16, 17].map(|tokens| reduced(sys::GGML_TYPE_F32, tokens)), [None, few(), few(), None]);
        assert_eq!([1, 2, 17].map(|tokens| reduced(sys::GGML_TYPE_BF16, tokens)), [None, few(), None]);
        let half_sums = Some(ReducedPrecision::CudaHalfSums);
        assert_eq!([1, 17].map(|tokens| reduced(sys::GGML_TYPE_F16, tokens)), [half_sums, None]);
        assert_eq!(reduced(sys::GGML_TYPE_Q8_0, 100), Some(ReducedPrecision::Weights("Q8_0".into())));
    }

    #[test]
    fn vulkan_rounds_attention_over_more_than_one_token() {
        let attention = |tokens| Matmul { per_head: true, packed: false, ..matmul(sys::GGML_TYPE_F32, tokens) };
        let reduced = [1, 2].map(|tokens| attention(tokens).reduced_precision(&Device::Vulkan(0)));
        assert_eq!(reduced, [None, Some(ReducedPrecision::VulkanAttention)]);
        assert_eq!(attention(2).reduced_precision(&Device::Cpu), None);
    }
}
