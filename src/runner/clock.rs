//! Elapsed time as a run stores it: milliseconds, to one decimal.

use std::time::Instant;

pub fn milliseconds(since: Instant) -> f64 {
    tenths(since.elapsed().as_secs_f64() * 1e3)
}

pub fn tenths(number: f64) -> f64 {
    (number * 10.0).round() / 10.0
}
