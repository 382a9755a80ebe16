//! Runs the matmul self-test on a ggml device, for each float type of weights.

use std::ptr;

use anyhow::{Result, ensure};
use llama_cpp_sys_2 as sys;

use super::tensor::Tensor;
use crate::engine::protocol::MatmulError;
use crate::engine::self_test;
use crate::engine::self_test::{COLUMNS, INNER, ROWS};
use crate::run::{Role, Sighting};

/// Each matmul's name, its weight type, and whether its activations are strided, as an attention head's are.
const MATMULS: [(&str, sys::ggml_type, bool); 4] = [
    ("F32", sys::GGML_TYPE_F32, false),
    ("BF16", sys::GGML_TYPE_BF16, false),
    ("F16", sys::GGML_TYPE_F16, false),
    ("F32 cache", sys::GGML_TYPE_F32, true),
];

pub fn run(device: sys::ggml_backend_dev_t) -> Result<(Vec<MatmulError>, Vec<Sighting>)> {
    let (activations, mut matmuls, mut sightings) = (self_test::activations(), Vec::new(), Vec::new());
    let weights: Vec<f32> =
        (0..COLUMNS).flat_map(|column| (0..INNER).map(move |inner| self_test::scaled_weight(inner, column))).collect();
    let strided: Vec<f32> = activations.chunks(INNER).flat_map(|row| row.repeat(2)).collect();
    for (name, element, is_strided) in MATMULS {
        let (observed, device) = matmul(device, element, &weights, if is_strided { &strided } else { &activations })?;
        matmuls.push(self_test::measure(
            name,
            observed.into_iter().map(f64::from),
            &activations,
            self_test::scaled_weight,
        ));
        sightings.push(Sighting { device, role: Role::Work, op: "MUL_MAT".into(), name: name.into() });
    }
    Ok((matmuls, sightings))
}

/// Uses the first `INNER` activations of each row. Returns the result and the device that held it.
fn matmul(
    device: sys::ggml_backend_dev_t,
    element: sys::ggml_type,
    weights: &[f32],
    activations: &[f32],
) -> Result<(Vec<f32>, String)> {
    let mut stored = vec![0f32; weights.len()];
    let mut result = vec![0f32; ROWS * COLUMNS];
    let (rows, inner, columns) = (ROWS as i64, INNER as i64, COLUMNS as i64);
    // SAFETY: each copy is the size of its tensor, and every vector here is at least that large.
    unsafe {
        let backend = sys::ggml_backend_dev_init(device, ptr::null());
        ensure!(!backend.is_null(), "llama.cpp cannot initialize the device");
        let context =
            sys::ggml_init(sys::ggml_init_params { mem_size: 1 << 20, mem_buffer: ptr::null_mut(), no_alloc: true });
        let w = sys::ggml_new_tensor_2d(context, element, inner, columns);
        let x = sys::ggml_new_tensor_2d(context, sys::GGML_TYPE_F32, (activations.len() / ROWS) as i64, rows);
        let view = sys::ggml_view_2d(context, x, inner, rows, (*x).nb[1], 0);
        let (y, graph) = (sys::ggml_mul_mat(context, w, view), sys::ggml_new_graph(context));
        sys::ggml_build_forward_expand(graph, y);
        let buffer = sys::ggml_backend_alloc_ctx_tensors(context, backend);
        ensure!(!buffer.is_null(), "llama.cpp cannot allocate memory on the device");

        sys::ggml_quantize_chunk(element, weights.as_ptr(), stored.as_mut_ptr().cast(), 0, columns, inner, ptr::null());
        sys::ggml_backend_tensor_set(w, stored.as_ptr().cast(), 0, sys::ggml_nbytes(w));
        sys::ggml_backend_tensor_set(x, activations.as_ptr().cast(), 0, sys::ggml_nbytes(x));
        let status = sys::ggml_backend_graph_compute(backend, graph);
        sys::ggml_backend_tensor_get(y, result.as_mut_ptr().cast(), 0, sys::ggml_nbytes(y));
        let held_by = Tensor::new(&*y).device();

        sys::ggml_backend_buffer_free(buffer);
        sys::ggml_free(context);
        sys::ggml_backend_free(backend);
        ensure!(status == sys::GGML_STATUS_SUCCESS, "llama.cpp cannot compute on the device (status {status})");
        Ok((result, held_by))
    }
}
