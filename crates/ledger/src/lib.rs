//! The durable state of one deployment: budgets, runs, approvals, tiers and the audit trail.
//!
//! The audit trail is the only thing that a call writes. All other state is a fold over its
//! records, which each process keeps in memory and brings up to date at the start of a
//! transaction. So a transaction costs one appended row however many budgets it checks, and no
//! state can change without a record that says so.

mod access;
mod amounts;
mod approval;
pub mod audit;
mod book;
mod budget;
mod cache;
mod call;
mod clock;
mod content;
mod error;
mod fleet;
mod ledger;
mod open;
mod query;
mod queue;
mod record;
mod series;
mod state;
mod store;
mod totals;
mod trust;
mod view;

pub use access::{Access, Login, Operator, Roster, Token};
pub use amounts::{Amounts, Quantity, money_from_units, money_to_units};
pub use approval::{Approval, ApprovalState, Held};
pub use book::Book;
pub use budget::{Cap, Claim, Exceeded, Limit, Mark, Meter, Wish};
pub use call::{
    Code, Decided, Denial, Effect, EffectRecord, Ended, Fate, Sent, Started, Subject, Trace, Undo,
    is_own_agent,
};
pub use clock::{Clock, SystemClock};
pub use content::{Content, digest};
pub use error::LedgerError;
pub use fleet::{Lanes, Link, Member};
pub use ledger::Ledger;
pub use query::Filter;
pub use record::{Alert, Entry, Event, Record, RunOpened, StopScope};
pub use series::Window;
pub use state::{Agent, FirstUse, OpenCall, RecordedStop, Root, Run};
pub use store::Address;
pub use totals::{AgentTotals, Durations, Totals};
pub use trust::{Gate, GateMark, Schedule, SignOff, ThreatReview, Trust, Verdict};
pub use view::SOURCES_KEPT;
