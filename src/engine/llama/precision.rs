//! Detects ggml nodes that compute in fewer than 32 bits even at `--precision exact`. A backend picks its kernel by the
//! operands' types and shapes, so one self-test cannot cover a whole model. These rules follow ggml's source.

use llama_cpp_sys_2 as sys;

use super::backends;
use super::tensor::Tensor;
use crate::engine::cuda;
use crate::engine::protocol::ReducedPrecision;
use crate::model::weights::GgmlType;
use crate::settings::{CUDA_OWN_KERNEL_TOKENS, Device};

/// Up to this many tokens, Vulkan uses its matrix-vector kernel, which keeps its operands' types.
const VULKAN_VECTOR_TOKENS: i64 = 8;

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
    /// Whether the device is an NVIDIA GPU with tensor cores for TF32 and BF16.
    has_tf32: bool,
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
                has_tf32: matches!(device, Device::Cuda(gpu) if cuda::has_tf32(*gpu)),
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
        // Experts skip the vector kernel, and in a large batch each one gets only its share of the tokens.
        let cuda_own_from = |min| self.of_experts || (min..=CUDA_OWN_KERNEL_TOKENS.into()).contains(&self.tokens);
        match (device, self.element) {
            (Device::Vulkan(_), sys::GGML_TYPE_F32 | sys::GGML_TYPE_F16 | sys::GGML_TYPE_BF16) if vulkan_vector => None,
            // ggml_vk_mul_mat_q_f16 copies an operand that is not packed to F16, whatever the device can do.
            (Device::Vulkan(_), sys::GGML_TYPE_F32 | sys::GGML_TYPE_F16) => {
                (!self.packed).then_some(ReducedPrecision::VulkanAttention)
            }
            (Device::Cuda(_), sys::GGML_TYPE_F32 | sys::GGML_TYPE_BF16) if !self.has_tf32 => None,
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
        Matmul { element, tokens, per_head: false, of_experts: false, packed: true, has_tf32: true }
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
    fn cuda_rounds_the_matmuls_of_experts_at_any_batch_size() {
        for tokens in [1, 16, 2048] {
            let experts = Matmul { of_experts: true, ..matmul(sys::GGML_TYPE_F32, tokens) };
            assert_eq!(experts.reduced_precision(&Device::Cuda(0)), Some(ReducedPrecision::CudaFewTokens));
        }
    }

    #[test]
    fn before_ampere_cuda_rounds_only_f16_matmuls() {
        let reduced = |element| Matmul { has_tf32: false, ..matmul(element, 8) }.reduced_precision(&Device::Cuda(0));
        let elements = [sys::GGML_TYPE_F32, sys::GGML_TYPE_BF16, sys::GGML_TYPE_F16];
        assert_eq!(elements.map(reduced), [None, None, Some(ReducedPrecision::CudaHalfSums)]);
    }

    #[test]
    fn vulkan_rounds_attention_over_more_than_one_token() {
        let attention = |tokens| Matmul { per_head: true, packed: false, ..matmul(sys::GGML_TYPE_F32, tokens) };
        let reduced = [1, 2].map(|tokens| attention(tokens).reduced_precision(&Device::Vulkan(0)));
        assert_eq!(reduced, [None, Some(ReducedPrecision::VulkanAttention)]);
        assert_eq!(attention(2).reduced_precision(&Device::Cpu), None);
    }
}
