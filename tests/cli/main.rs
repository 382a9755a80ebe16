//! The binary, run as a user runs it, on real runtimes. `scripts/test` sets up the Python tools that these need.

mod commands;
mod diff;
mod docs;
mod examine;
mod field_reports;
mod fleets;
mod folders;
mod leftovers;
mod libraries;
mod mock_server;
mod narrowings;
mod openjevx;
mod outputs;
mod packages;
mod processes;
mod reading;
mod record;
mod references;
mod release;
mod servers;
mod support;
mod verdict;
