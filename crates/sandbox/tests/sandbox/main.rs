//! The sandbox, tested with real components, real folders and servers on loopback.
#![expect(
    clippy::unwrap_used,
    clippy::indexing_slicing,
    clippy::panic,
    reason = "helpers fail a test by panicking"
)]

mod arguments;
mod cache;
mod commands;
mod grants;
mod guests;
mod http;
mod limits;
mod loading;
mod mock;
mod scheduling;
mod secrets;
mod standby;
mod support;
