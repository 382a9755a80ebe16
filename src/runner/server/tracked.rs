//! A flag that only some APIs read, so that it can be refused if the server's API did not.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::util::{Failure, Result, warn};

/// A flag that only some APIs act on. It remembers whether one did.
#[derive(Clone, Default)]
pub struct Tracked<T> {
    flag: &'static str,
    pub(super) value: Option<T>,
    is_harmless: bool,
    was_read: Arc<AtomicBool>,
}

impl<T: Copy> Tracked<T> {
    pub fn new(flag: &'static str, value: Option<T>, is_harmless: bool) -> Self {
        Self { flag, value, is_harmless, was_read: Arc::default() }
    }

    pub(super) fn read(&self) -> Option<T> {
        self.was_read.store(true, Ordering::Relaxed);
        self.value
    }

    pub(super) fn check_was_read(&self, situation: &str) -> Result<()> {
        if self.value.is_none() || self.was_read.load(Ordering::Relaxed) {
            return Ok(());
        }
        let message = format!("{} has no effect {situation}", self.flag);
        if !self.is_harmless {
            return Err(Failure::usage(message, "remove it, and set this where the server is started"));
        }
        warn(message);
        Ok(())
    }
}
