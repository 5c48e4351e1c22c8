//! `[[rules]]`

mod bind;
pub(crate) mod condition;
pub(crate) mod example;
pub(crate) mod index;
pub(crate) mod test;
pub(crate) mod text;

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

use self::condition::{Condition, Subject};
use self::example::Example;
use self::test::Reading;
use crate::error::Result;
use crate::pattern::admits;
use crate::reader::Node;
use crate::{Action, Class, Classes, Pattern, Place, Placed, Question, Tool};

/// Binding compares each condition of a rule with every other.
const MOST_CONDITIONS: usize = 64;

/// Displays as `rule 3 (belay.toml:41)`.
#[derive(Clone, Debug, Serialize)]
pub struct RuleName {
    /// Counted from 1.
    pub number: usize,
    #[serde(flatten)]
    pub place: Place,
}

impl fmt::Display for RuleName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rule {} ({})", self.number, self.place)
    }
}

/// A list or set that is empty narrows nothing.
#[derive(Debug)]
pub struct Rule {
    pub name: RuleName,
    pub agents: Vec<Placed<Pattern>>,
    pub contexts: Vec<Placed<Pattern>>,
    pub tools: Vec<Placed<Pattern>>,
    pub classes: Classes,
    /// The run has called one of these.
    pub after: Vec<Placed<Pattern>>,
    pub action: Action,
    /// Its conditions as they are written, for reports.
    pub when: Vec<serde_json::Value>,
    pub(crate) conditions: Vec<Condition>,
    pub(crate) examples: Vec<Example>,
}

impl Rule {
    pub(crate) fn read(node: Node<'_>) -> Result<Self> {
        let table = node
            .table(&["agent", "context", "tool", "class", "after", "when", "action", "examples"])?;
        let action = table.need("action", "\"ask\"")?.parsed()?;
        let reading = if action == Action::Allow { Reading::Narrow } else { Reading::Broad };
        let conditions = table.list("when", |node| Condition::read_all(node, reading))?;
        if conditions.len() > MOST_CONDITIONS {
            let message = format!("a rule can have at most {MOST_CONDITIONS} conditions");
            return Err(table.error(
                "when",
                message,
                "to test against many values, give one test a list",
            ));
        }
        Ok(Self {
            name: RuleName { number: 0, place: node.place() },
            agents: table.filter("agent", Node::parsed_here)?,
            contexts: table.filter("context", Node::parsed_here)?,
            tools: table.filter("tool", Node::parsed_here)?,
            classes: table.filter("class", Node::parsed)?.into_iter().collect(),
            after: table.filter("after", Node::parsed_here)?,
            action,
            when: table.list("when", Node::json)?,
            conditions: conditions.into_iter().flatten().collect(),
            examples: table.list("examples", Example::read)?,
        })
    }

    pub(crate) fn covers_tool(&self, tool: &str) -> bool {
        admits(&self.tools, tool)
    }

    pub fn covers_agent(&self, agent: &str) -> bool {
        admits(&self.agents, agent)
    }

    pub(crate) fn covers_class(&self, class: Class) -> bool {
        self.classes.is_empty() || self.classes.contains(class)
    }

    pub(crate) fn names_exactly(&self, tool: &str) -> bool {
        self.tools.iter().any(|pattern| pattern.as_str() == tool)
    }

    /// Whether it has `at_most` on the argument that moves the tool's money.
    pub(crate) fn has_ceiling(&self, tool: &Tool) -> bool {
        let on_amount = |subject: &Subject| matches!(subject, Subject::Arg(arg) if Some(arg) == tool.amount.as_ref());
        self.conditions
            .iter()
            .any(|condition| condition.test.is_ceiling() && on_amount(&condition.subject))
    }

    pub(crate) fn looks_at_effect(&self) -> bool {
        self.conditions.iter().any(Condition::is_on_effect)
    }

    /// The tool is not looked at: the index has chosen by it.
    pub(crate) fn matches(&self, question: &Question<'_>, class: Class) -> bool {
        self.applies(question, class)
            && self.conditions.iter().all(|condition| condition.holds(question))
    }

    /// Whether it matches, given an effect that suits it.
    pub(crate) fn may_match(&self, question: &Question<'_>, class: Class) -> bool {
        let may_hold = |condition: &Condition| match condition.subject {
            Subject::Arg(_) => condition.holds(question),
            Subject::Url | Subject::Paths => true,
        };
        self.applies(question, class) && self.conditions.iter().all(may_hold)
    }

    fn applies(&self, question: &Question<'_>, class: Class) -> bool {
        let is_among = |tools: &BTreeSet<String>, pattern: &Pattern| {
            if pattern.is_exact() {
                tools.contains(pattern.as_str())
            } else {
                tools.iter().any(|tool| pattern.matches(tool))
            }
        };
        let was_called = |pattern: &Placed<Pattern>| {
            is_among(question.history.called, pattern)
                || self.action != Action::Allow && is_among(question.history.in_doubt, pattern)
        };
        self.covers_class(class)
            && self.covers_agent(question.agent)
            && (self.contexts.is_empty()
                || question.context.is_some_and(|context| admits(&self.contexts, context)))
            && (self.after.is_empty() || self.after.iter().any(was_called))
    }
}
