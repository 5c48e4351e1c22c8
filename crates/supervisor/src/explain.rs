//! How a call would be decided, without running it.

use belay_ledger::{Code, Run};
use belay_policy::{Action, Decision, Explanation, History, Question, Tier};
use serde::Serialize;
use serde_json::Value;

use crate::stop::Target;
use crate::tiers::{Acting, Caveat};
use crate::{Caller, Error, Result, Supervisor};

/// The decision that a call would get now.
#[derive(Debug, Clone, Serialize)]
pub struct Explained {
    pub agent: String,
    pub tool: String,
    pub tier: Tier,
    pub action: Action,
    /// For the gravest thing that the tool is declared, or else able, to do.
    pub decision: Decision,
    /// The run that the call would join has read untrusted content, or private data.
    pub tainted: bool,
    pub private: bool,
    /// What else bears on the call, outside the rules.
    pub notes: Vec<String>,
    pub caveats: Vec<Caveat>,
    pub explanation: Explanation,
}

impl Supervisor {
    /// Explains a call with the history of the run that it would join. With no arguments at all,
    /// each counts as missing.
    pub fn explain(
        &self,
        caller: &Caller,
        tool: &str,
        args: Option<Value>,
        tier: Option<Tier>,
    ) -> Result<Explained> {
        let (loaded, agent) = (self.loaded()?, &*caller.agent);
        loaded.require_agent(agent)?;
        let (Some(policy), Some(found)) = (loaded.policy(), loaded.tool(tool)) else {
            let meant = belay_policy::closest(tool, loaded.tools().map(|tool| &*tool.name));
            let hint = meant.map_or_else(
                || "`belay check` lists the tools".to_owned(),
                |meant| format!("did you mean {meant}?"),
            );
            return Err(Error::invalid(format!("there is no tool named {tool}"), hint));
        };
        let bad = |cause: String| {
            Error::invalid(
                format!("{}: {cause}", Code::BadArguments),
                "`belay inspect` shows a plugin's parameters",
            )
        };
        let arguments = args
            .map(|args| found.function().decode(args))
            .transpose()
            .map_err(|error| bad(error.to_string()))?;
        let none = Value::Object(serde_json::Map::new());
        let args = arguments.as_ref().map_or(&none, |arguments| arguments.json());
        arguments.as_ref().map(|_| loaded.amount(tool, args)).transpose().map_err(bad)?;

        let (acting, hold, run) = self.core.ledger.read(|book| {
            let run: Option<Run> = caller.current_run(book, &self.core.state.flags)?;
            let acting = Acting::read(book, agent, loaded.footing(agent))?;
            Ok((acting, book.agent(agent)?.hold.clone(), run.unwrap_or_default()))
        })?;
        let (tier, tainted, private) =
            (tier.unwrap_or(acting.acts_as), !run.untrusted.is_empty(), run.private);
        let pinned = if caller.pinned.is_empty() { &run.opened.pinned } else { &caller.pinned };
        let in_doubt = &run.in_doubt(None);
        let explanation = policy.explain(&Question {
            context: caller.context.as_deref().or(run.opened.context.as_deref()),
            history: History { called: &run.called, in_doubt, tainted, private, pinned },
            ..Question::new(agent, tier, tool, args)
        });
        let gravest =
            explanation.declared.worst().or(explanation.classes.last().map(|answer| answer.class));
        let answer = explanation.classes.iter().find(|answer| Some(answer.class) == gravest);
        let decision = answer.map(|answer| &answer.decision).filter(|it| {
            explanation.decision.provisional && it.action >= explanation.decision.action
        });
        let decision = decision.unwrap_or(&explanation.decision).clone();

        let target = Target {
            deployment: &self.core.name,
            agent,
            run: Some(&run.opened.run),
            tool: Some(tool),
        };
        let stopped = self
            .core
            .state
            .flags
            .stops(&target)
            .then(|| "A stop is in force, so the call would be refused.".to_owned());
        let held =
            hold.map(|why| format!("An alert holds its effects, so each would ask: it {why}."));
        let notes = stopped.into_iter().chain(held).collect();
        Ok(Explained {
            agent: agent.to_owned(),
            tool: tool.to_owned(),
            tier,
            action: decision.action,
            decision,
            tainted,
            private,
            notes,
            caveats: acting.caveats,
            explanation,
        })
    }
}
