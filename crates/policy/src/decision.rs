//! What is asked of the policy, and what it answers.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;
use serde_json::Value;
use url::Url;

use crate::{Action, Class, Classes, Money, Place, RuleName, Tier};

/// One moment of one call. A call is asked about:
///
/// | when | `observed` | `effect` | `only_observed` |
/// |---|---|---|---|
/// | before the run | none | `Unknown` | no |
/// | at each read | that read's class | `Paths` or `Request` | yes |
/// | at each effect | that effect's classes | `Paths` or `Request` | no |
/// | at the end, if it showed no effect | the classes of its reads | `None` | no |
#[derive(Clone, Copy, Debug)]
pub struct Question<'a> {
    pub agent: &'a str,
    pub tier: Tier,
    pub context: Option<&'a str>,
    pub tool: &'a str,
    pub observed: Classes,
    /// Decides a read alone, leaving the tool's declared classes for its effect.
    pub only_observed: bool,
    pub args: &'a Value,
    pub effect: Effect<'a>,
    pub history: History<'a>,
}

impl<'a> Question<'a> {
    /// The question before the run, with no context and no history.
    pub fn new(agent: &'a str, tier: Tier, tool: &'a str, args: &'a Value) -> Self {
        Self {
            agent,
            tier,
            context: None,
            tool,
            observed: Classes::NONE,
            only_observed: false,
            args,
            effect: Effect::Unknown,
            history: History::default(),
        }
    }

    /// The same call when it shows a read or an effect of these classes.
    #[must_use]
    pub fn showing(self, observed: Classes, effect: Effect<'a>) -> Self {
        Self { observed, effect, only_observed: !observed.has_effect(), ..self }
    }

    /// The same call when it has ended with no effect, having made reads of these classes.
    #[must_use]
    pub fn ended(self, reads: Classes) -> Self {
        Self { observed: reads, effect: Effect::None, only_observed: false, ..self }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Effect<'a> {
    /// The call has not run yet.
    Unknown,
    /// It ended and showed none.
    None,
    /// Absolute guest paths, read or changed.
    Paths(&'a [&'a str]),
    /// With the URL that [`crate::Profile::grant`] gave.
    Request { method: &'a str, url: &'a Url },
}

/// What the run has done so far, in this call and in earlier ones.
#[derive(Clone, Copy, Debug)]
pub struct History<'a> {
    /// The tools of its earlier calls.
    pub called: &'a BTreeSet<String>,
    /// The tools of calls that may count as made. They can only make the answer stricter.
    pub in_doubt: &'a BTreeSet<String>,
    /// It has read untrusted content.
    pub tainted: bool,
    /// It has read private data.
    pub private: bool,
    pub pinned: &'a BTreeMap<String, String>,
}

impl Default for History<'_> {
    fn default() -> Self {
        static TOOLS: BTreeSet<String> = BTreeSet::new();
        static PINNED: BTreeMap<String, String> = BTreeMap::new();
        Self { called: &TOOLS, in_doubt: &TOOLS, tainted: false, private: false, pinned: &PINNED }
    }
}

/// Displays for operators, as in `ask: the table says so for write at T1`.
#[derive(Clone, Debug, Serialize)]
pub struct Decision {
    pub action: Action,
    /// The gravest class that got this action.
    pub class: Class,
    pub reason: Reason,
    /// How many people it takes to run the call: 1 or 2 for `ask` and `suggest`, and otherwise 0.
    pub approvers: u8,
    /// Before the run, the answer is the loosest that the call can still get. It is final if it
    /// refuses or asks about a read. Otherwise it is provisional: the call runs and is decided again.
    pub provisional: bool,
}

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Reason {
    Rule {
        rule: RuleName,
    },
    /// No rule matched.
    Table {
        tier: Tier,
    },
    /// No rule matched a write at T1, and the merge is its approval.
    AwaitsMerge,
    /// A rule matched, but may not loosen the table that far.
    Limited {
        rule: RuleName,
        tier: Tier,
    },
    /// An `allow` of this rule, or of the table, became `ask`.
    Tainted {
        rule: Option<RuleName>,
        tier: Tier,
    },
    TwoPeople {
        above: Money,
        place: Place,
    },
    /// The argument that moves money holds no valid amount.
    NoAmount,
    /// The tool is not on the agent's list.
    NotListed {
        place: Place,
    },
    /// No rule matched, and the agent has `unmatched = "stop"`.
    Unmatched {
        place: Place,
    },
    /// A tool that is declared to read showed an effect.
    DeclaredRead {
        place: Place,
    },
    UnknownAgent,
    UnknownTool,
}

impl Decision {
    pub(crate) fn new(action: Action, class: Class, reason: Reason) -> Self {
        Self {
            action,
            class,
            reason,
            approvers: matches!(action, Action::Ask | Action::Suggest).into(),
            provisional: false,
        }
    }

    /// The rule that matched, even if something overrode it.
    pub fn rule(&self) -> Option<&RuleName> {
        match &self.reason {
            Reason::Rule { rule } | Reason::Limited { rule, .. } => Some(rule),
            Reason::Tainted { rule, .. } => rule.as_ref(),
            _ => None,
        }
    }

    /// The reason in words, without the action.
    pub fn because(&self) -> impl fmt::Display {
        let class = self.class;
        fmt::from_fn(move |f| match &self.reason {
            Reason::Rule { rule } => write!(f, "{rule} says so for {class}"),
            Reason::Table { tier } => write!(f, "the table says so for {class} at {tier}"),
            Reason::Limited { rule, tier } => {
                write!(f, "the table says so for {class} at {tier}, and {rule} cannot loosen it")
            }
            Reason::Tainted { rule: Some(rule), .. } => {
                write!(
                    f,
                    "the run has read untrusted content, and {rule} allows {class} with no conditions"
                )
            }
            Reason::Tainted { rule: None, tier } => {
                write!(
                    f,
                    "the run has read untrusted content, and only the table allows {class} at {tier}"
                )
            }
            Reason::TwoPeople { above, place } => {
                write!(f, "two people approve an amount above {above} ({place})")
            }
            Reason::NotListed { place } => {
                write!(f, "the tool is not on the agent's list ({place})")
            }
            Reason::Unmatched { place } => write!(
                f,
                "no rule matches {class}, and the agent has unmatched = \"stop\" ({place})"
            ),
            Reason::DeclaredRead { place } => {
                write!(f, "the tool is declared to read ({place}), and the call is {class}")
            }
            Reason::AwaitsMerge => f.write_str("a person reviews the write at the merge"),
            Reason::NoAmount => f.write_str("the call's amount cannot be read"),
            Reason::UnknownAgent => f.write_str("there is no such agent"),
            Reason::UnknownTool => f.write_str("there is no such tool"),
        })
    }
}

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.action, self.because())
    }
}
