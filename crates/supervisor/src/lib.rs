//! The pipeline that decides, meters and records every call, and the controls around it.
//!
//! A [`Supervisor`] makes calls for one deployment. A [`State`] watches, decides, stops and rolls
//! back, for every deployment in a state folder, and needs no config.
//!
//! ```
//! use std::sync::Arc;
//!
//! use belay_supervisor::ledger::{Code, StopScope};
//! use belay_supervisor::{Caller, Options, Request, State, Supervisor};
//! use serde_json::json;
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let folder = tempfile::tempdir()?;
//! let config = folder.path().join("belay.toml");
//! std::fs::write(folder.path().join("notes.txt"), "hello")?;
//! std::fs::write(&config, r#"
//!     name = "example"
//!     plugins.files = { source = "builtin:files", profile = "read-only" }
//!     agents.reader = { tools = ["files_read-file"] }
//! "#)?;
//!
//! let state = State::at(folder.path().join("state"))?;
//! let supervisor = Supervisor::open(&state, &config, Options::default())?;
//! let caller = Arc::new(Caller::new("reader"));
//! let read = Request::new("files_read-file", json!({ "path": "notes.txt" }));
//! assert_eq!(supervisor.call(&caller, read.clone()).await?.result, json!({ "result": "hello" }));
//!
//! state.kill(StopScope::default(), "on-call", None)?;
//! assert_eq!(supervisor.call(&caller, read).await.unwrap_err().code, Code::Stopped);
//! # Ok(())
//! # }
//! ```

mod account;
mod approvals;
mod budgets;
mod call;
mod charge;
mod checkpoints;
mod collect;
mod compensate;
mod download;
mod drill;
mod error;
mod explain;
mod fleet;
mod keeper;
mod loaded;
mod merge;
mod monitor;
mod notices;
mod outbound;
mod platform;
mod plugins;
mod recovery;
mod refusal;
mod register;
mod rollback;
mod runs;
pub mod screen;
mod secrets;
mod stamp;
mod state;
mod stop;
mod supervisor;
pub mod text;
mod tiers;
mod tree;
pub mod trust;
pub mod watch;
mod webhooks;

pub use account::operator_name;
pub use approvals::{Approver, Review, standing};
pub use call::{Outcome, Progress, Reply, Request, Shown, ShownRequest};
pub use charge::{Charge, Charged};
pub use checkpoints::read_checkpoints;
pub use collect::Collected;
pub use compensate::{Amends, SentCall};
pub use download::Obtained;
pub use drill::{Drilled, RogueCommand, rogue_main};
pub use error::{Error, Result};
pub use explain::Explained;
pub use loaded::{Loaded, Tool};
pub use merge::{MergeReview, Merged};
pub use notices::Sink;
pub use outbound::body_at_most;
pub use refusal::Refusal;
pub use rollback::{PathOutcome, PathReport, Planned, RollbackReport, Undoing, Work};
pub use runs::{Caller, RunSummary};
pub use state::{Deployment, State};
pub use stop::{Killed, Reached, Resumed, Stop, Unreached, Why, describe};
pub use supervisor::{Options, Single, Supervisor};
pub use tiers::{Acting, Caveat, tier_of};
pub use tokio_util::sync::CancellationToken;
pub use tree::tree_digest;
pub use watch::Found;
pub use {
    belay_files as files, belay_ledger as ledger, belay_plugins as builtins,
    belay_policy as policy, belay_sandbox as sandbox,
};

/// The agent under whose name the operator's own calls and rollbacks are recorded.
pub const OPERATOR: &str = "@operator";
