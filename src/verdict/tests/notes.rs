use super::examples::changed;
use crate::verdict::notes::warnings;

#[test]
fn a_build_that_leaves_the_cpus_dot_products_unused_is_a_warning() {
    let count = |variant: &str, flag: &str| {
        let run = changed(|run| {
            run.runtime.libraries.insert("CPU variant".into(), variant.into());
            run.machine.cpu_flags = vec!["neon".into(), flag.into()];
        });
        warnings(&run, None).len()
    };
    assert_eq!(count("built in (NEON)", "dotprod"), 1);
    assert_eq!(count("built in (NEON)", "fp16"), 0);
    assert_eq!(count("built in (NEON FP16_VA DOTPROD)", "dotprod"), 0);
    assert_eq!(count("armv8.0_1", "dotprod"), 0);
}
