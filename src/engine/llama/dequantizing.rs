//! Float32 matmuls on the CPU, from weights that stay as they are stored. Each thread dequantizes a few rows at a time,
//! and multiplies them with ggml's own F32 kernel while they are in its cache.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::LazyLock;

use llama_cpp_sys_2 as sys;

/// How many values of one matrix a thread dequantizes at a time, which fits a core's L2 cache.
const SLICE_VALUES: usize = 1 << 16;
/// ggml's F32 kernel is fastest on a multiple of this many rows.
const ROW_STEP: usize = 16;
const CACHE_LINE: usize = 64;
/// `GGML_N_TASKS_MAX`, which the bindings lack.
const ALL_THREADS: c_int = -1;

/// The parameters of a custom op that calls `multiply`. ggml keeps their layout private, so it makes them itself.
static CUSTOM_OP: LazyLock<[i32; 16]> = LazyLock::new(|| {
    let arena = Arena::new();
    // SAFETY: the tensor has no inputs and no data, and is read before its arena is freed.
    unsafe {
        let (element, inputs, data) = (sys::GGML_TYPE_F32, ptr::null_mut(), ptr::null_mut());
        (*sys::ggml_custom_4d(arena.0, element, 1, 1, 1, 1, inputs, 0, Some(multiply), ALL_THREADS, data)).op_params
    }
});

/// Turns a matmul with weights of fewer than 32 bits into a custom op, so the stored type's kernel never runs.
///
/// # Safety
/// `node` is in an allocated graph on the CPU, and has not been computed yet. Its first input is weights that are not
/// repacked.
pub unsafe fn take_over(node: &mut sys::ggml_tensor) {
    let is_matmul = [sys::GGML_OP_MUL_MAT, sys::GGML_OP_MUL_MAT_ID].contains(&node.op);
    if is_matmul && type_traits(unsafe { (*node.src[0]).type_ }).to_float.is_some() {
        (node.op, node.op_params) = (sys::GGML_OP_CUSTOM, *CUSTOM_OP);
    }
}

/// The matmul that a node was, if it has been taken over.
pub fn original_op(node: &sys::ggml_tensor) -> Option<sys::ggml_op> {
    let op = if node.src[2].is_null() { sys::GGML_OP_MUL_MAT } else { sys::GGML_OP_MUL_MAT_ID };
    (node.op == sys::GGML_OP_CUSTOM && node.op_params == *CUSTOM_OP).then_some(op)
}

pub fn type_traits(element: sys::ggml_type) -> &'static sys::ggml_type_traits {
    // SAFETY: ggml checked the type when it read the header, and its table is static.
    unsafe { &*sys::ggml_get_type_traits(element) }
}

/// Computes one thread's share of the rows. The slices do not depend on the number of threads, so the result does not.
unsafe extern "C" fn multiply(node: *mut sys::ggml_tensor, thread: c_int, threads: c_int, _: *mut c_void) {
    // SAFETY: ggml passes a node that `take_over` accepted, whose inputs are computed. A slice of its weights is read
    // within their shape, and each thread writes other columns of the result.
    unsafe {
        let (node, stored) = (&*node, &*(*node).src[0]);
        let [length, rows, height, depth] = stored.ne.map(|it| it as usize);
        let step = (SLICE_VALUES / length / ROW_STEP).max(1) * ROW_STEP;
        let edge = |thread: c_int| rows.min(rows.div_ceil(step) * thread as usize / threads as usize * step);
        let to_float = type_traits(stored.type_).to_float.expect("only such weights are taken over");
        let (matrices, mut kernel) = (matrices_in_use(node), Kernel::new());
        let mut buffer = vec![0f32; step * length * height * depth + CACHE_LINE];
        let values = buffer.as_mut_ptr().add(buffer.as_ptr().align_offset(CACHE_LINE));
        for first in (edge(thread)..edge(thread + 1)).step_by(step) {
            let count = step.min(rows - first);
            for &matrix in &matrices {
                let start = matrix % height * stored.nb[2] + matrix / height * stored.nb[3];
                for row in 0..count {
                    let from = stored.data.byte_add(start + (first + row) * stored.nb[1]);
                    to_float(from, values.add((matrix * count + row) * length), length as i64);
                }
            }
            let mut slice = sys::ggml_tensor {
                type_: sys::GGML_TYPE_F32,
                ne: [length, count, height, depth].map(|it| it as i64),
                nb: [1, length, length * count, length * count * height].map(|it| it * size_of::<f32>()),
                data: values.cast(),
                ..*stored
            };
            let mut part = sys::ggml_tensor {
                op: original_op(node).expect("it was taken over"),
                op_params: [0; 16],
                data: node.data.byte_add(first * node.nb[0]),
                ..*node
            };
            (part.src[0], part.ne[0]) = (&raw mut slice, count as i64);
            kernel.compute(&mut part);
        }
    }
}

/// Of a mixture of experts, only those that a token was routed to.
///
/// # Safety
/// The node's inputs are computed, and are in the host's memory.
unsafe fn matrices_in_use(node: &sys::ggml_tensor) -> Vec<usize> {
    let [_, _, height, depth] = unsafe { (*node.src[0]).ne };
    let ids = unsafe { node.src[2].as_ref() };
    let mut is_used = vec![ids.is_none(); (height * depth) as usize];
    if let Some(ids) = ids {
        for token in 0..ids.ne[1] as usize {
            for slot in 0..ids.ne[0] as usize {
                let expert = unsafe { *ids.data.byte_add(token * ids.nb[1] + slot * ids.nb[0]).cast::<i32>() };
                is_used[expert as usize] = true;
            }
        }
    }
    (0..is_used.len()).filter(|&matrix| is_used[matrix]).collect()
}

/// Room for a few of ggml's objects, without their data.
struct Arena(*mut sys::ggml_context);

impl Arena {
    fn new() -> Self {
        let parameters = sys::ggml_init_params { mem_size: 1 << 12, mem_buffer: ptr::null_mut(), no_alloc: true };
        // SAFETY: it only allocates, and aborts if it cannot.
        Self(unsafe { sys::ggml_init(parameters) })
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: it is freed once.
        unsafe { sys::ggml_free(self.0) };
    }
}

/// ggml's CPU backend, on the calling thread alone.
struct Kernel {
    backend: sys::ggml_backend_t,
    graph: *mut sys::ggml_cgraph,
    _arena: Arena,
}

impl Kernel {
    fn new() -> Self {
        let arena = Arena::new();
        // SAFETY: a model has loaded, so the CPU backend is registered. It exports this function with this signature.
        unsafe {
            let device = sys::ggml_backend_dev_by_type(sys::GGML_BACKEND_DEVICE_TYPE_CPU);
            let (backend, name) = (sys::ggml_backend_dev_init(device, ptr::null()), c"ggml_backend_set_n_threads");
            let address =
                sys::ggml_backend_reg_get_proc_address(sys::ggml_backend_dev_backend_reg(device), name.as_ptr());
            let set_threads = std::mem::transmute::<*mut c_void, sys::ggml_backend_set_n_threads_t>(address);
            set_threads.expect("the CPU backend has threads")(backend, 1);
            Self { backend, graph: sys::ggml_new_graph_custom(arena.0, 1, false), _arena: arena }
        }
    }

    /// # Safety
    /// The node and its inputs point to memory of their shapes.
    unsafe fn compute(&mut self, node: &mut sys::ggml_tensor) {
        let status = unsafe {
            sys::ggml_graph_clear(self.graph);
            sys::ggml_graph_add_node(self.graph, node);
            sys::ggml_backend_graph_compute(self.backend, self.graph)
        };
        assert_eq!(status, sys::GGML_STATUS_SUCCESS, "ggml could not multiply dequantized weights");
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        // SAFETY: it is freed once.
        unsafe { sys::ggml_backend_free(self.backend) };
    }
}
