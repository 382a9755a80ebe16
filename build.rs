//! A `dynamic-backends` binary finds llama.cpp's shared libraries in `lib/` beside it, or where its wheel puts them.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var_os("CARGO_FEATURE_DYNAMIC_BACKENDS").is_none() {
        return;
    }
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "macos") {
        println!("cargo::rustc-link-arg-bins=-Wl,-rpath,@executable_path/lib,-rpath,@executable_path/../lib/driftgate");
    } else {
        // The older kind of path, which also serves the libraries' own needs and outranks LD_LIBRARY_PATH.
        println!("cargo::rustc-link-arg-bins=-Wl,--disable-new-dtags,-rpath,$ORIGIN/lib:$ORIGIN/../lib/driftgate");
    }
}
