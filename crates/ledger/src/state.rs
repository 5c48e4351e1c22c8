//! The state that the records add up to.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::series::Tally;
use crate::{Amounts, Content, RunOpened, Sent, StopScope, Subject, Trace, Trust};

/// What is true of the deployment as a whole.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Root {
    pub deployment: String,
    /// The public key of the checkpoints. Its first digits also end every id.
    pub key: String,
    /// The config file that the deployment's name is bound to.
    pub config: Option<PathBuf>,
    pub config_digest: String,
    pub agents: BTreeSet<Arc<str>>,
    pub open_calls: BTreeMap<Arc<str>, OpenCall>,
    /// Approvals that are pending or granted.
    pub open_approvals: BTreeSet<String>,
    /// The stops that were recorded and not lifted. A fleet goes by these; one machine, by its flags.
    pub stops: Vec<RecordedStop>,
    pub totals: crate::Totals,
    /// When the last drill ran, and whether it passed.
    pub drill: Option<(Timestamp, bool)>,
    /// The records of the last config and the last drill.
    pub config_seq: u64,
    pub drill_seq: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RecordedStop {
    /// Within this deployment, which it does not name.
    pub scope: StopScope,
    pub by: String,
    pub reason: Option<String>,
    pub at: Timestamp,
}

/// A call in flight.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OpenCall {
    pub subject: Subject,
    pub args: Content,
    pub trace: Trace,
    pub process: Arc<str>,
    pub since: Timestamp,
    pub reserved: Amounts,
    pub approval: Option<String>,
    /// The effect requests that it was cleared to send.
    pub sent: Vec<Sent>,
}

/// What is true of one agent.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Agent {
    pub tier: u8,
    pub trust: Trust,
    /// The runs that callers join when they name none, by slot.
    pub open_runs: BTreeMap<String, Arc<str>>,
    /// Why the agent's effects ask, while an alert holds them.
    pub hold: Option<String>,
    /// When a person last lifted a hold or a stop. Alerts count afresh from then.
    pub cleared: Option<Timestamp>,
    /// Alert episodes under way, and when each ends.
    pub episodes: BTreeMap<String, Option<Timestamp>>,
    /// Calls whose last request had an unknown fate, each with the id of its first try.
    pub unknown: BTreeMap<String, Arc<str>>,
    /// Recent failures, oldest first: which call, and when.
    pub failures: Vec<(String, Timestamp)>,
    pub tools: BTreeMap<String, FirstUse>,
    pub hosts: BTreeMap<String, FirstUse>,
    /// How many of its calls have run.
    pub calls_run: u64,
}

/// When an agent first used something, and how many of its calls had run before.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct FirstUse {
    pub at: Timestamp,
    pub after_calls: u64,
}

impl Default for Agent {
    fn default() -> Self {
        Self {
            tier: 1,
            trust: Trust::default(),
            open_runs: BTreeMap::new(),
            hold: None,
            cleared: None,
            episodes: BTreeMap::new(),
            unknown: BTreeMap::new(),
            failures: Vec::new(),
            tools: BTreeMap::new(),
            hosts: BTreeMap::new(),
            calls_run: 0,
        }
    }
}

/// One stretch of an agent's work.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Run {
    /// Shared, because every call of the run carries it.
    pub opened: Arc<RunOpened>,
    pub since: Timestamp,
    pub last: Timestamp,
    pub first_seq: u64,
    pub last_seq: u64,
    pub called: Arc<BTreeSet<String>>,
    pub(crate) ended_in_doubt: BTreeSet<String>,
    /// The first few places where it read untrusted content.
    pub untrusted: Vec<String>,
    pub private: bool,
    pub effect_requests: u64,
    /// Approvals whose end the agent has not been told, by the call that they answer.
    pub awaited: BTreeMap<String, String>,
    /// Use by tool, and under the empty name the whole.
    pub(crate) tallies: BTreeMap<String, Tally>,
}

impl Run {
    pub fn used(&self) -> Amounts {
        self.tallies.get("").map_or_default(|tally| tally.used)
    }

    /// The tools beyond `called` from which the agent may have learnt something: those with a call
    /// that ended in doubt or is in flight. One call in flight of the tool `asking` is left out.
    pub fn in_doubt(&self, asking: Option<&str>) -> BTreeSet<String> {
        let in_flight = self.tallies.iter().filter_map(|(tool, tally)| {
            let own = u64::from(asking == Some(tool));
            (!tool.is_empty() && tally.reserved.count(crate::Quantity::Calls) > own).then_some(tool)
        });
        let tools = in_flight.chain(&self.ended_in_doubt);
        tools.filter(|tool| !self.called.contains(*tool)).cloned().collect()
    }

    pub fn calls_in_flight(&self) -> u64 {
        self.tallies.get("").map_or(0, |tally| tally.reserved.count(crate::Quantity::Calls))
    }
}
