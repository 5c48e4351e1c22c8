//! What the audit trail says of one call.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize, Serializer};

use crate::{Amounts, Claim, Content, digest};

/// Why a call gave no result.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Code {
    BadArguments,
    UnknownTool,
    ToolError,
    Trapped,
    Timeout,
    OverLimit,
    OverBudget,
    RateLimited,
    Blocked,
    Suggested,
    PendingApproval,
    Denied,
    Stopped,
    Conflict,
    OutcomeUnknown,
    Unavailable,
}

impl fmt::Display for Code {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Whose call a record is about.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subject {
    pub call: Arc<str>,
    pub run: Arc<str>,
    pub agent: Arc<str>,
    pub tool: Arc<str>,
}

/// Whether this is a name under which belay or the operator acts. Such calls are recorded like any
/// other, but take nothing from the deployment's budgets. No config can name an agent so.
pub fn is_own_agent(agent: &str) -> bool {
    agent.starts_with('@')
}

impl Subject {
    /// A name that identical calls share.
    pub fn key(tool: &str, args: &Content) -> String {
        digest([tool, &args.identity()])
    }
}

/// A W3C trace id: 32 hex digits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
pub struct Trace(#[serde(with = "hex")] [u8; 16]);

impl Trace {
    pub fn random() -> Self {
        Self(rand::random())
    }

    /// The trace id of a `traceparent` value, if it has a valid one.
    pub fn from_traceparent(traceparent: &str) -> Option<Self> {
        let mut id = [0; 16];
        hex::decode_to_slice(traceparent.split('-').nth(1)?, &mut id).ok()?;
        (id != [0; 16]).then_some(Self(id))
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:032x}", u128::from_be_bytes(self.0))
    }
}

/// Every record of a call has one, and `hex` would build a string for it.
impl Serialize for Trace {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A call that was let in, and what it reserved.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Started {
    #[serde(flatten)]
    pub subject: Subject,
    pub args: Content,
    /// The process that runs it. If that dies, the reservation is charged in full.
    pub process: Arc<str>,
    /// The digest of the plugin.
    pub plugin: Arc<str>,
    pub trace: Trace,
    pub claim: Claim,
    /// The approval that this call uses up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval: Option<String>,
}

/// A decision, and the rule or table cell that made it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decided {
    pub action: String,
    pub class: String,
    pub rule: String,
}

/// Something that outlasts a call.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    /// `paths` holds the first few of `count`; the journal has them all.
    Files {
        count: u64,
        paths: Vec<String>,
        /// They join the run's unmerged work, and change no file yet.
        #[serde(default, skip_serializing_if = "is_false")]
        unmerged: bool,
    },
    Request {
        method: String,
        url: String,
        bytes: u64,
        #[serde(default, skip_serializing_if = "is_false")]
        keyed: bool,
    },
}

impl Effect {
    pub fn is_unmerged(&self) -> bool {
        matches!(self, Self::Files { unmerged: true, .. })
    }
}

/// The record that reaches the disk before an effect does.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct EffectRecord {
    #[serde(flatten)]
    pub subject: Subject,
    pub effect: Effect,
    /// Names the exact request, or the exact diff that was approved.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    pub decision: Decided,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub approvers: Vec<String>,
    pub trace: Trace,
    pub claim: Claim,
}

/// The call that would compensate another's requests.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Undo {
    pub tool: String,
    pub plugin: String,
    /// The digest of that plugin when the requests were sent.
    pub digest: String,
    /// The arguments, or why they could not be worked out.
    pub args: Result<Content, String>,
}

/// What became of an effect request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    Answered(u16),
    Unknown,
}

impl Fate {
    /// Whether the server answered, and not with an error.
    pub fn is_accepted(self) -> bool {
        matches!(self, Self::Answered(..400))
    }
}

/// An effect request that left, or may have.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sent {
    pub method: String,
    pub url: String,
    pub fate: Fate,
    /// It carried an idempotency key.
    #[serde(default, skip_serializing_if = "is_false")]
    pub keyed: bool,
}

/// A path or URL that a call was refused, for the operator.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Denial {
    pub target: String,
    pub reason: String,
    /// The profile line that would grant it, where one could.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grant: Option<String>,
}

fn is_false(flag: &bool) -> bool {
    !flag
}

/// How a call ended, whether it ran or was refused at once.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Ended {
    #[serde(flatten)]
    pub subject: Subject,
    pub args: Content,
    pub trace: Trace,
    /// Absent when the call gave a result.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<Code>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// What the operator should know of the refusal, and the agent was not told.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub result: Option<Content>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub decision: Option<Decided>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval: Option<String>,
    pub used: Amounts,
    /// The plugin ran, and not as a preview, so the agent may know what it read.
    #[serde(default, skip_serializing_if = "is_false")]
    pub ran: bool,
    /// It is not known to have run, yet what it read may have got out: it reported progress, or its
    /// process died.
    #[serde(default, skip_serializing_if = "is_false")]
    pub in_doubt: bool,
    /// The config had no tool of that name, whatever the call was refused for.
    #[serde(default, skip_serializing_if = "is_false")]
    pub no_such_tool: bool,
    /// Where it read untrusted content.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub untrusted: Vec<String>,
    /// It read private data.
    #[serde(default, skip_serializing_if = "is_false")]
    pub private: bool,
    /// The hosts that it made requests to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hosts: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sent: Vec<Sent>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub undo: Option<Undo>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub denials: Vec<Denial>,
    /// What the plugin logged or printed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub logs: Vec<String>,
}

impl Ended {
    /// The record of a call that did nothing, to be filled in.
    pub fn new(subject: Subject, args: Content, trace: Trace) -> Self {
        Self {
            subject,
            args,
            trace,
            code: None,
            message: None,
            detail: None,
            result: None,
            decision: None,
            approval: None,
            used: Amounts::default(),
            ran: false,
            in_doubt: false,
            no_such_tool: false,
            untrusted: Vec::new(),
            private: false,
            hosts: Vec::new(),
            sent: Vec::new(),
            undo: None,
            denials: Vec::new(),
            logs: Vec::new(),
        }
    }

    pub fn has_effect(&self) -> bool {
        !self.sent.is_empty() || self.used[crate::Quantity::FilesChanged] > 0
    }
}
