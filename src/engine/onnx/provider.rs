//! Registers an execution provider by name. Any error is fatal, whereas `ort` would only log it.

use std::ffi::{CString, c_char};
use std::ptr;

use ort::AsPointer;
use ort::ep::{ArbitrarilyConfigurableExecutionProvider, CUDA, ExecutionProvider, ROCm, TensorRT};
use ort::session::builder::SessionBuilder;

use crate::engine::system::text;
use crate::settings::{Assignments, TENSORRT};

pub fn available() -> anyhow::Result<Vec<String>> {
    let (mut names, mut count) = (ptr::null_mut(), 0);
    // SAFETY: the runtime fills `names` with `count` C strings, which are copied before they are released.
    unsafe {
        checked((ort::api().GetAvailableProviders)(&mut names, &mut count))?;
        let providers = (0..count as usize).map(|index| text(*names.add(index))).collect();
        checked((ort::api().ReleaseAvailableProviders)(names, count))?;
        Ok(providers)
    }
}

fn with_options<P: ArbitrarilyConfigurableExecutionProvider>(provider: P, options: &Assignments) -> P {
    options.iter().fold(provider, |provider, (key, value)| provider.with_arbitrary_config(key, value))
}

pub fn register(builder: &mut SessionBuilder, provider: &str, options: &Assignments) -> anyhow::Result<()> {
    match provider {
        "CPUExecutionProvider" => {}
        // These have their own entry points, and the generic one does not know them.
        "CUDAExecutionProvider" => with_options(CUDA::default(), options).register(builder)?,
        "ROCMExecutionProvider" => with_options(ROCm::default(), options).register(builder)?,
        TENSORRT => with_options(TensorRT::default(), options).register(builder)?,
        _ => {
            let strings =
                options.iter().map(|(key, value)| Ok((CString::new(key.as_str())?, CString::new(value.as_str())?)));
            let strings: Vec<(CString, CString)> = strings.collect::<anyhow::Result<_>>()?;
            let (keys, values): (Vec<*const c_char>, Vec<_>) =
                strings.iter().map(|(key, value)| (key.as_ptr(), value.as_ptr())).unzip();
            let (name, append) = (CString::new(provider)?, ort::api().SessionOptionsAppendExecutionProvider);
            // SAFETY: `keys` and `values` are equally long, and every string outlives the call.
            checked(unsafe { append(builder.ptr_mut(), name.as_ptr(), keys.as_ptr(), values.as_ptr(), keys.len()) })?;
        }
    }
    Ok(())
}

pub fn checked(status: ort::sys::OrtStatusPtr) -> ort::Result<()> {
    // SAFETY: every caller passes a status that the runtime has just returned.
    unsafe { ort::Error::result_from_status(status) }
}

/// Drops the builder that an error carries, which cannot cross threads.
pub fn built(step: ort::session::builder::BuilderResult) -> ort::Result<SessionBuilder> {
    Ok(step?)
}
