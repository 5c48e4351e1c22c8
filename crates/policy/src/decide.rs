//! The decision: a pure function of policy and question.

use crate::policy::Listing;
use crate::{
    Action, Class, Classes, Decision, Effect, History, Money, Placed, Policy, Question, Reason,
    Rule, Tier, Tool, Unmatched,
};

impl Policy {
    pub fn decide(&self, question: &Question<'_>) -> Decision {
        let decide = |question: &Question<'_>| match self.judge(question) {
            Ok(judge) => judge.decide(),
            Err(refusal) => refusal,
        };
        if question.history.in_doubt.is_empty() {
            return decide(question);
        }
        // A rule that a call in doubt brings in could otherwise hide a stricter one below it.
        let history = History { in_doubt: History::default().in_doubt, ..question.history };
        let without = decide(&Question { history, ..*question });
        std::cmp::max_by_key(decide(question), without, |decision| decision.action)
    }

    pub(crate) fn judge<'a>(&'a self, question: &'a Question<'a>) -> Result<Judge<'a>, Decision> {
        let refuse = |action, declared, reason| {
            Decision::new(
                action,
                (question.observed | declared).worst().unwrap_or(Class::ReadPublic),
                reason,
            )
        };
        let agent = self
            .agent(question.agent)
            .ok_or_else(|| refuse(Action::Block, Classes::NONE, Reason::UnknownAgent))?;
        let tool = self
            .tool(question.tool)
            .ok_or_else(|| refuse(Action::Block, Classes::NONE, Reason::UnknownTool))?;
        let not_listed =
            || refuse(Action::Stop, tool.classes, Reason::NotListed { place: agent.place.clone() });
        let listing = tool.listings.get(question.agent).ok_or_else(not_listed)?;
        Ok(Judge { rules: &self.config().rules, agent, tool, listing: *listing, question })
    }
}

/// Decides one question about a tool that is on the agent's list.
pub(crate) struct Judge<'a> {
    rules: &'a [Rule],
    agent: &'a crate::Agent,
    pub tool: &'a Tool,
    listing: Listing,
    question: &'a Question<'a>,
}

impl<'a> Judge<'a> {
    fn decide(&self) -> Decision {
        let observed = self.observed();
        if let Some(refusal) = self.effect_of_a_reader(observed) {
            return refusal;
        }
        let before_run = matches!(self.question.effect, Effect::Unknown);
        let at_read = self.question.only_observed && observed.has_read() && !observed.has_effect();
        let classes = if at_read { observed } else { observed | self.tool.classes };
        let mut decision = match (classes.is_empty(), before_run) {
            (true, true) => self.loosest(self.tool.possible),
            (true, false) => self.strictest(Class::ReadPublic.into(), false),
            (false, _) => self.strictest(classes, at_read),
        };
        if !at_read {
            decision = self.with_amount(decision);
        }
        let holds_unseen = decision.action == Action::Ask && decision.class.is_read();
        decision.provisional = before_run && !decision.action.refuses() && !holds_unseen;
        decision
    }

    /// What the question says was observed, with what follows from the effect itself.
    fn observed(&self) -> Classes {
        let Question { observed, effect, only_observed, .. } = *self.question;
        let at_effect = observed.has_effect() || !(only_observed && observed.has_read());
        match effect {
            Effect::Request { .. } if at_effect && observed.worst() < Some(Class::External) => {
                observed.with(Class::External)
            }
            Effect::Paths(_) if observed.is_empty() => Class::Write.into(),
            _ => observed,
        }
    }

    /// A read that carries private data is `external` too, but it is still a read.
    fn effect_of_a_reader(&self, observed: Classes) -> Option<Decision> {
        let writes = observed.contains(Class::Write) && self.tool.read_only();
        let sends = self.tool.only_reads() && observed.has_effect() && !observed.has_read();
        let place = self.tool.place.as_ref().filter(|_| writes || sends)?;
        Some(Decision::new(
            Action::Block,
            observed.worst()?,
            Reason::DeclaredRead { place: place.clone() },
        ))
    }

    /// A call has all of these classes, so the strictest answer wins.
    fn strictest(&self, classes: Classes, at_read: bool) -> Decision {
        let decisions = classes.iter().map(|class| {
            let decision = self.class(class);
            let excused = class.is_read()
                && matches!(decision.reason, Reason::Unmatched { .. })
                && (classes.has_effect() || at_read && self.only_effects_have_rules(class));
            if excused { self.by_table(class) } else { decision }
        });
        decisions
            .max_by_key(|decision| decision.action)
            .unwrap_or_else(|| self.class(Class::ReadPublic))
    }

    /// A call has not yet shown which of these classes it has, so it may get the loosest answer.
    fn loosest(&self, classes: Classes) -> Decision {
        let mut loosest = self.class(Class::ReadPublic);
        for class in classes.iter().filter(|class| *class != Class::ReadPublic) {
            if loosest.action == Action::Allow {
                break;
            }
            loosest = std::cmp::min_by_key(loosest, self.class(class), |decision| decision.action);
        }
        loosest
    }

    /// Whether the call may yet be matched for its effect, with no rule that says what it may read.
    fn only_effects_have_rules(&self, read: Class) -> bool {
        let before_run = Question { effect: Effect::Unknown, ..*self.question };
        let has_rule = |class| self.candidates().any(|rule| rule.may_match(&before_run, class));
        !has_rule(read)
            && self.tool.possible.iter().any(|class| !class.is_read() && has_rule(class))
    }

    /// The answer for one class. Where the effect is not at hand, the loosest that any effect could get.
    pub fn class(&self, class: Class) -> Decision {
        let question = self.question;
        let first = self.tool.index.first(question, |at| {
            self.rules.get(at).is_some_and(|rule| rule.matches(question, class))
        });
        let mut decision = match first.and_then(|at| self.rules.get(at)) {
            Some(rule) => self.by_rule(rule, class),
            None => self.without_rule(class),
        };
        let effect_unseen = match question.effect {
            Effect::Unknown => true,
            // Each read was decided when it was made, with its path or URL.
            Effect::None => class.is_read() && question.observed.has_read(),
            Effect::Paths(_) | Effect::Request { .. } => false,
        };
        if effect_unseen && decision.action != Action::Allow {
            let earlier = self
                .tool
                .index
                .on_effects
                .iter()
                .take_while(|at| first.is_none_or(|first| **at < first));
            for rule in earlier.filter_map(|at| self.rules.get(*at)) {
                if self.action_of(rule, class) < decision.action && rule.may_match(question, class)
                {
                    decision =
                        std::cmp::min_by_key(decision, self.by_rule(rule, class), |decision| {
                            decision.action
                        });
                }
            }
        }
        decision
    }

    /// The rules that name this tool, in order.
    pub fn candidates(&self) -> impl Iterator<Item = &'a Rule> {
        let rules = self.rules;
        self.tool.index.all.iter().filter_map(move |at| rules.get(*at))
    }

    pub fn without_rule(&self, class: Class) -> Decision {
        match self.agent.unmatched {
            Unmatched::Stop => Decision::new(
                Action::Stop,
                class,
                Reason::Unmatched { place: self.agent.place.clone() },
            ),
            Unmatched::Table => self.by_table(class),
        }
    }

    /// Whether the person whom T1 would ask about a write is asked at the merge instead.
    fn awaits_merge(&self, class: Class) -> bool {
        let writable = || self.tool.profile.mounts.iter().filter(|mount| mount.writable);
        let all_reviewed = |path: Option<&str>| {
            let holds =
                |guest| path.is_none_or(|path| std::path::Path::new(path).starts_with(guest));
            let mut holders = writable().filter(|mount| holds(&mount.guest)).peekable();
            holders.peek().is_some() && holders.all(|mount| mount.reviewed)
        };
        class == Class::Write
            && self.question.tier == Tier::T1
            && match self.question.effect {
                Effect::Unknown | Effect::None | Effect::Paths([]) => all_reviewed(None),
                Effect::Paths(paths) => paths.iter().all(|path| all_reviewed(Some(path))),
                Effect::Request { .. } => false,
            }
    }

    fn by_table(&self, class: Class) -> Decision {
        if self.awaits_merge(class) {
            return Decision::new(Action::Allow, class, Reason::AwaitsMerge);
        }
        let tier = self.question.tier;
        let action = class.cell(tier).default;
        if self.taint_asks(action, class) {
            return Decision::new(Action::Ask, class, Reason::Tainted { rule: None, tier });
        }
        Decision::new(action, class, Reason::Table { tier })
    }

    pub fn by_rule(&self, rule: &Rule, class: Class) -> Decision {
        let (tier, name) = (self.question.tier, rule.name.clone());
        let action = self.action_of(rule, class);
        if self.taint_asks(action, class) && rule.conditions.is_empty() {
            return Decision::new(Action::Ask, class, Reason::Tainted { rule: Some(name), tier });
        }
        let reason = if action == rule.action {
            Reason::Rule { rule: name }
        } else {
            Reason::Limited { rule: name, tier }
        };
        Decision::new(action, class, reason)
    }

    /// A rule's action, kept within its cell of the table.
    fn action_of(&self, rule: &Rule, class: Class) -> Action {
        if self.awaits_merge(class) {
            return rule.action;
        }
        let cell = class.cell(self.question.tier);
        let may_loosen = || {
            let metered = || self.listing.has_spend_budget && rule.has_ceiling(self.tool);
            rule.names_exactly(&self.tool.name)
                && rule.classes.contains(class)
                && (class != Class::Financial || metered())
        };
        let loosens = rule.action < cell.default && cell.loosest < cell.default && may_loosen();
        rule.action.max(if loosens { cell.loosest } else { cell.default })
    }

    fn taint_asks(&self, action: Action, class: Class) -> bool {
        self.question.history.tainted && action == Action::Allow && class >= Class::External
    }

    /// What the amount adds: two people above the threshold, and a person if it cannot be read.
    fn with_amount(&self, decision: Decision) -> Decision {
        let amount = self.tool.amount(self.question.args);
        let exceeds =
            |above: &&Placed<Money>| !matches!(amount, Ok(Some(amount)) if amount <= above.value);
        let ask = |reason| Decision::new(Action::Ask, decision.class.max(Class::Financial), reason);
        match (decision.action, self.tool.two_person_above.as_ref().filter(exceeds)) {
            (Action::Allow | Action::Ask, Some(above)) => Decision {
                approvers: 2,
                ..ask(Reason::TwoPeople { above: above.value, place: above.place.clone() })
            },
            (Action::Suggest, Some(_)) => Decision { approvers: 2, ..decision },
            (Action::Allow, None) if amount.is_err() => ask(Reason::NoAmount),
            _ => decision,
        }
    }
}
