//! Runs WebAssembly components with only what they were granted.
//!
//! [`Plugin::parse`] lists a plugin's functions and their JSON schemas without compiling it.
//! [`Function::decode`] checks a call's arguments. [`Sandbox::prepare`] compiles the plugin once,
//! and [`Sandbox::call`] runs one function in a fresh instance. Files go through a
//! [`belay_files::Stage`], and everything else that leaves the instance goes through a [`Host`].

mod call;
mod compile;
mod control;
mod error;
mod host;
mod http;
mod instance;
mod json;
mod os;
mod plugin;
mod replay;
mod sandbox;
mod schedule;
mod standby;
mod store;
mod text;
mod ticker;
mod wasi;

pub use ::http::{HeaderMap, HeaderName, Method};
pub use belay_files::Halt;
pub use call::{Call, Failure, Finished, Grants, Limit, Limits, Output};
pub use compile::{Compiler, Prepared, compile_main, prune_cache};
pub use error::LoadError;
pub use host::{Admission, BudgetLeft, Fate, Host, Level, NotAdmitted, Request, Secret};
pub use json::{Arguments, BadArguments, screen};
pub use plugin::{Function, MAX_PLUGIN_BYTES, Plugin, Skipped};
pub use replay::Replay;
pub use sandbox::{Capacity, Options, Sandbox};

pub use self::http::{HttpClient, HttpOptions, HttpOptionsError, Proxy, Resolver};
