//! The verdict's rules, on runs small enough to work out by hand. Boundaries use numbers that are exact in binary.

mod between;
mod cases;
mod claims;
mod coverage;
mod drift;
mod examples;
mod notes;
mod outcomes;
mod placement;
mod policy;
mod references;
mod summaries;
