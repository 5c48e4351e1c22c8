//! Faults in rules that leave the policy usable, and so are found by `belay check` and not at bind.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::error::{ConfigError, quoted};
use crate::pattern::admits;
use crate::rules::condition::{Condition, Subject};
use crate::rules::example::Example;
use crate::rules::test::{Reading, Test};
use crate::schema::Leaves;
use crate::words::words;
use crate::{
    Action, Class, Classes, Decision, Effect, History, Pattern, Place, Placed, Policy, Question,
    Rule, RuleName, Tool,
};

words! {
    FindingKind, "a kind of finding" {
        /// Earlier rules take every call that this one matches.
        Shadowed = "shadowed",
        ExampleFailed = "example-failed",
        /// A regex is too large to compile.
        TooLarge = "too-large",
        /// No tool of the rule can have its class, or its kind of effect, as the profiles stand.
        NeverMatches = "never-matches",
        /// The rule allows a class that it may not loosen.
        CannotLoosen = "cannot-loosen",
        /// The rule tightens by an argument that one of its tools lacks, and so matches all of that tool's calls.
        MatchesEveryCall = "matches-every-call",
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub kind: FindingKind,
    /// It fails the check. The others are warnings.
    pub is_error: bool,
    pub rule: RuleName,
    pub place: Place,
    pub message: String,
    pub fix: String,
}

impl Finding {
    fn new(
        kind: FindingKind,
        rule: &Rule,
        place: &Place,
        message: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        let is_error = matches!(
            kind,
            FindingKind::Shadowed | FindingKind::ExampleFailed | FindingKind::TooLarge
        );
        Self {
            kind,
            is_error,
            rule: rule.name.clone(),
            place: place.clone(),
            message: message.into(),
            fix: fix.into(),
        }
    }

    /// The same, as a diagnostic that underlines its line.
    pub fn diagnostic(&self) -> ConfigError {
        self.place.error(&self.message, &self.fix)
    }
}

impl Policy {
    pub(super) fn findings(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        for rule in &self.config().rules {
            let tools = self.tools_of(rule);
            findings.extend(never_matches(rule, &tools).or_else(|| self.shadowed(rule, &tools)));
            findings.extend(cannot_loosen(rule, &tools));
            for condition in &rule.conditions {
                findings.extend(
                    too_large(rule, condition)
                        .into_iter()
                        .chain(matches_every_call(rule, condition, &tools)),
                );
            }
            findings.extend(
                rule.examples.iter().filter_map(|example| self.failed(rule, example, &tools)),
            );
        }
        findings
    }

    fn shadowed(&self, rule: &Rule, tools: &[&Tool]) -> Option<Finding> {
        let rules = &self.config().rules;
        let mut by = BTreeSet::new();
        for tool in tools {
            let earlier = tool
                .index
                .all
                .iter()
                .filter_map(|at| rules.get(*at))
                .take_while(|other| other.name.number < rule.name.number);
            let wider: Vec<&Rule> = earlier.filter(|other| is_wider(other, rule)).collect();
            for agent in tool.listings.keys().filter(|agent| rule.covers_agent(agent)) {
                for class in tool.possible.iter().filter(|class| rule.covers_class(*class)) {
                    let taker = wider
                        .iter()
                        .find(|other| other.covers_agent(agent) && other.covers_class(class))?;
                    by.insert((taker.name.number, taker.name.to_string()));
                }
            }
        }
        let by: Vec<String> = by.into_iter().map(|(_, name)| name).collect();
        let message = format!(
            "this rule is shadowed: every call that it matches is taken by {}",
            by.join(" or ")
        );
        let fix = "the first match wins, so move it up, or remove it";
        (!by.is_empty())
            .then(|| Finding::new(FindingKind::Shadowed, rule, &rule.name.place, message, fix))
    }

    fn failed(&self, rule: &Rule, example: &Example, tools: &[&Tool]) -> Option<Finding> {
        let (message, fix) = match self.run(rule, example, tools) {
            Some(decision) if decision.action == example.expect => return None,
            Some(decision) => (
                format!("this example expects {}, and gets {decision}", example.expect),
                "correct the rules or the example",
            ),
            None => (
                "this example has no agent and tool to run with".to_owned(),
                "give it an `agent` and a `tool` that exist",
            ),
        };
        Some(Finding::new(FindingKind::ExampleFailed, rule, &example.place, message, fix))
    }

    fn run(&self, rule: &Rule, example: &Example, tools: &[&Tool]) -> Option<Decision> {
        let agent_for = |tool: &Tool| match &example.agent {
            Some(name) => self.agent(name),
            None => self.agent(tool.listings.keys().find(|agent| rule.covers_agent(agent))?),
        };
        let tool = match &example.tool {
            Some(name) => self.tool(name)?,
            None => tools
                .iter()
                .find(|tool| agent_for(tool).is_some_and(|agent| agent.lists(&tool.name)))?,
        };
        let called = example.after.clone().unwrap_or_else(|| {
            self.tools()
                .map(|tool| tool.name.clone())
                .filter(|name| !rule.after.is_empty() && admits(&rule.after, name))
                .collect()
        });
        let paths: Vec<&str> = example.paths.iter().map(String::as_str).collect();
        let (effect, usual) = match &example.url {
            Some(url) => (Effect::Request { method: "POST", url }, Some(Class::External)),
            None if paths.is_empty() => (Effect::Paths(&[]), None),
            None => (Effect::Paths(&paths), Some(Class::Write)),
        };
        let class = example
            .class
            .or(rule.classes.worst())
            .or(tool.classes.worst())
            .or(usual)
            .or(tool.possible.worst());
        let question = Question {
            context: example
                .context
                .as_deref()
                .or_else(|| rule.contexts.first().map(|context| context.as_str())),
            history: History {
                called: &called,
                tainted: example.tainted,
                pinned: &example.pinned,
                ..History::default()
            },
            ..Question::new(&agent_for(tool)?.name, example.tier, &tool.name, &example.args)
        };
        Some(self.decide(&question.showing(Classes::from_iter(class), effect)))
    }
}

/// Whether `wider` matches whenever `rule` does, as far as context, `after` and conditions go.
fn is_wider(wider: &Rule, rule: &Rule) -> bool {
    let includes = |wider: &[Placed<Pattern>], own: &[Placed<Pattern>]| {
        wider.is_empty()
            || !own.is_empty() && own.iter().all(|pattern| admits(wider, pattern.as_str()))
    };
    let follows = |needed: &Condition| {
        rule.conditions.iter().any(|own| {
            own.subject == needed.subject
                && own.test.implies(&needed.test)
                && !is_complement(own, needed)
        })
    };
    includes(&wider.contexts, &rule.contexts)
        && includes(&wider.after, &rule.after)
        && wider.conditions.iter().all(follows)
}

/// The same test, first to allow and then to tighten, is how a rule catches the values in doubt.
fn is_complement(own: &Condition, earlier: &Condition) -> bool {
    own.reading == Reading::Broad && earlier.reading == Reading::Narrow && own.test == earlier.test
}

fn never_matches(rule: &Rule, tools: &[&Tool]) -> Option<Finding> {
    let can_show = |tool: &Tool, condition: &Condition| match condition.subject {
        Subject::Arg(_) => true,
        Subject::Url => tool.profile.http.iter().any(|entry| entry.serves(&tool.name)),
        Subject::Paths => !tool.profile.mounts.is_empty(),
    };
    let can_match = |tool: &&Tool| {
        tool.possible.iter().any(|class| rule.covers_class(class))
            && rule.conditions.iter().all(|condition| can_show(tool, condition))
    };
    let message =
        "this rule can never match: none of its tools can have its class or its kind of effect";
    let fix = "check the rule's `class` against the tools' classes and profiles";
    (!tools.iter().any(can_match))
        .then(|| Finding::new(FindingKind::NeverMatches, rule, &rule.name.place, message, fix))
}

fn cannot_loosen(rule: &Rule, tools: &[&Tool]) -> Option<Finding> {
    let held_back = |tool: &&Tool| {
        let may_loosen = |class| rule.names_exactly(&tool.name) && rule.classes.contains(class);
        let class = tool.possible.iter().rev().find(|class| {
            *class >= Class::External && rule.covers_class(*class) && !may_loosen(*class)
        })?;
        Some(format!(
            "this rule does not loosen the table for `{class}` calls of {}",
            quoted(&tool.name)
        ))
    };
    let message = tools.iter().filter(|_| rule.action == Action::Allow).find_map(held_back)?;
    let fix = "to loosen it, name the tool without a wildcard, and the class; otherwise name the classes that you mean";
    Some(Finding::new(FindingKind::CannotLoosen, rule, &rule.name.place, message, fix))
}

fn too_large(rule: &Rule, condition: &Condition) -> Option<Finding> {
    let fails = matches!(&condition.test, Test::Regex(regexes) if regexes.iter().any(|regex| regex.compiled().is_none()));
    fails.then(|| {
        Finding::new(
            FindingKind::TooLarge,
            rule,
            &condition.place,
            "this regex is too large to compile",
            "use smaller repeat counts",
        )
    })
}

fn matches_every_call(rule: &Rule, condition: &Condition, tools: &[&Tool]) -> Option<Finding> {
    let (Subject::Arg(pointer), Reading::Broad) = (&condition.subject, condition.reading) else {
        return None;
    };
    let tool = tools
        .iter()
        .find(|tool| Leaves::of([&tool.input_schema], pointer, &condition.place).is_err())?;
    let message = format!(
        "{} has no argument {}, so this condition holds for all of its calls",
        quoted(&tool.name),
        quoted(pointer.as_str())
    );
    let fix = "name only the tools that have the argument, or test `effect` instead";
    Some(Finding::new(FindingKind::MatchesEveryCall, rule, &condition.place, message, fix))
}
