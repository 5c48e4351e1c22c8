//! Asking the policy about what a call does, and setting its approval against the answer.

use std::collections::BTreeSet;
use std::sync::Arc;

use belay_ledger::{
    Approval, Book, Cap, Code, Decided, EffectRecord, Event, LedgerError, RunOpened, Subject, Wish,
};
use belay_policy::{Action, Class, Classes, Decision, Effect, History, Question, Tier};
use jiff::Timestamp;

use super::flight::{Flight, Seen};
use super::hold::{self, Ask, NO_EFFECT, Shown};
use super::job::Job;
use crate::Refusal;
use crate::budgets::Over;
use crate::tiers::acting_tier;
use crate::trust::Footing;

/// What the ledger knows that bears on a decision.
#[derive(Default)]
pub(super) struct Standing {
    pub tier: Tier,
    pub run: Arc<RunOpened>,
    pub run_since: Timestamp,
    pub called: Arc<BTreeSet<String>>,
    pub in_doubt: BTreeSet<String>,
    pub tainted: bool,
    pub private: bool,
    /// Why an alert holds the agent's effects.
    pub hold: Option<String>,
    /// The identical call whose request had an unknown fate.
    pub repeats: Option<Arc<str>>,
}

impl Standing {
    pub fn read(
        book: &mut Book<'_>,
        job: &Job,
        subject: &Subject,
        run: &Arc<RunOpened>,
    ) -> Result<Self, LedgerError> {
        let footing = job.loaded.as_ref().map_or(Footing::NONE, |it| it.footing(&subject.agent));
        let tier = acting_tier(book, &subject.agent, footing)?;
        let agent = book.agent(&subject.agent)?;
        let key = (!agent.unknown.is_empty()).then(|| Subject::key(&subject.tool, &job.args));
        let repeats = key.and_then(|key| agent.unknown.get(&key).cloned());
        let mut standing =
            Self { tier, run: run.clone(), hold: agent.hold.clone(), repeats, ..Self::default() };
        let has_started = book.root().open_calls.contains_key(&subject.call);
        if let Some(run) = book.run(&subject.run)? {
            standing.in_doubt = run.in_doubt(has_started.then_some(&subject.tool));
            (standing.run_since, standing.called) = (run.since, run.called.clone());
            (standing.tainted, standing.private) = (!run.untrusted.is_empty(), run.private);
        }
        Ok(standing)
    }
}

/// The policy's answer, in the terms that the pipeline and the record need.
#[derive(Debug, Clone)]
pub(super) struct Ruling {
    pub action: Action,
    pub class: Class,
    /// Every class that was decided.
    pub classes: Classes,
    /// Put into words only when it is recorded, which most of a call's rulings never are.
    because: Because,
    pub approvers: u8,
    pub provisional: bool,
}

#[derive(Debug, Clone)]
enum Because {
    Policy(Decision),
    Outside(String),
}

impl Ruling {
    fn rule(&self) -> String {
        match &self.because {
            Because::Policy(decision) => decision.because().to_string(),
            Because::Outside(reason) => reason.clone(),
        }
    }

    pub fn record(&self) -> Decided {
        Decided {
            action: self.action.as_str().into(),
            class: self.class.as_str().into(),
            rule: self.rule(),
        }
    }

    /// Turns `allow` into `ask`, for a reason that lies outside the rules.
    fn ask_because(&mut self, reason: Option<String>) {
        if let (Action::Allow, Some(reason)) = (self.action, reason) {
            (self.action, self.because) = (Action::Ask, Because::Outside(reason));
        }
    }
}

/// Why belay ends a call that the plugin would have gone on with.
pub(super) enum Ending {
    /// With `stops`, the run is stopped too.
    Refused {
        refusal: Refusal,
        decision: Option<Decided>,
        stops: bool,
    },
    Held(Box<Ask>),
}

impl From<Refusal> for Ending {
    fn from(refusal: Refusal) -> Self {
        Self::Refused { refusal, decision: None, stops: false }
    }
}

impl Ending {
    /// What a ruling other than `allow` leads to.
    pub fn by(ruling: &Ruling, shown: Shown) -> Self {
        let refusal = match ruling.action {
            Action::Allow | Action::Ask | Action::Suggest => {
                return Self::Held(Box::new(Ask::new(ruling, shown)));
            }
            Action::Block => Refusal::new(
                Code::Blocked,
                format!(
                    "Policy does not allow this call ({}). Do not retry it; find another way, or tell the user.",
                    ruling.class
                ),
            ),
            Action::Stop => Refusal::new(
                Code::Stopped,
                "Policy stops the run at this call. Do not retry; tell the user.",
            ),
        };
        Self::Refused {
            refusal: refusal.detail(ruling.rule()),
            decision: Some(ruling.record()),
            stops: ruling.action == Action::Stop,
        }
    }

    /// Puts the effect, and its digest, before the person who will be asked.
    pub fn showing(self, effect: impl FnOnce() -> Result<(Shown, String), Refusal>) -> Self {
        match self {
            Self::Held(ask) => effect().map_or_else(Self::from, |(shown, digest)| {
                Self::Held(Box::new(Ask { shown, effect: Some(digest), ..*ask }))
            }),
            refused => refused,
        }
    }

    /// What budgets with no room lead to. One that nobody can waive must come first.
    pub fn over(over: &[Over], shown: Shown) -> Self {
        match over.first() {
            Some(first) if !first.asks => first.refusal().into(),
            _ => Self::Held(Box::new(Ask::to_exceed(over, shown))),
        }
    }

    /// What an effect that may not go on leads to. A person is asked once, about the rule and the
    /// budgets together, and not at all if a budget would refuse what they approved.
    fn of_effect(ruling: Option<Ruling>, over: &[Over]) -> Self {
        // The caller knows the effect, and puts it in place of `NoEffect`.
        match (Self::over(over, Shown::NoEffect), ruling) {
            (_, Some(ruling)) if ruling.action > Action::Suggest => {
                Self::by(&ruling, Shown::NoEffect)
            }
            (Self::Held(budgets), Some(mut ruling)) => {
                ruling.ask_because(Some(budgets.decision.rule));
                let ask = Ask::new(&ruling, Shown::NoEffect);
                Self::Held(Box::new(Ask { over_budget: budgets.over_budget, ..ask }))
            }
            (ending, _) => ending,
        }
    }
}

/// An effect that a call wants to have.
pub(super) struct Proposal<'a> {
    pub observed: Classes,
    pub effect: Effect<'a>,
    pub record: belay_ledger::Effect,
    /// Names the exact effect. It is needed whenever the call runs under an approval.
    pub digest: Option<String>,
    pub wish: Wish,
    pub also: Option<&'a Cap>,
}

/// Leave to commit or send. Only [`Flight::permit`] makes one, after it has written the record.
#[must_use]
pub(super) struct Permit(());

impl Permit {
    /// Makes the record durable, and looks a last time for a stop. The effect may follow.
    pub fn seal(self, flight: &Flight) -> Result<(), Ending> {
        flight.core().ledger.sync().map_err(Refusal::from)?;
        flight.cut_off().map_or(Ok(()), |refusal| Err(refusal.into()))
    }
}

impl Flight {
    /// `None` for the operator, who is asked nothing. With `reading`, only `observed` is decided.
    pub fn decide(
        &self,
        seen: &Seen,
        observed: Classes,
        effect: Effect<'_>,
        reading: bool,
    ) -> Option<Ruling> {
        let policy = self.call.loaded.policy().filter(|_| self.job.role().is_agent())?;
        let standing = &seen.standing;
        let history = History {
            called: &standing.called,
            in_doubt: &standing.in_doubt,
            tainted: standing.tainted || !seen.untrusted.is_empty(),
            private: standing.private || seen.private,
            pinned: &standing.run.pinned,
        };
        let decision = policy.decide(&Question {
            agent: &self.subject.agent,
            tier: standing.tier,
            context: standing.run.context.as_deref(),
            tool: &self.subject.tool,
            observed,
            only_observed: reading,
            args: self.call.arguments.json(),
            effect,
            history,
        });
        Some(Ruling {
            action: decision.action,
            class: decision.class,
            classes: if reading { observed } else { observed | self.call.tool.classes }
                .with(decision.class),
            approvers: decision.approvers,
            provisional: decision.provisional,
            because: Because::Policy(decision),
        })
    }

    /// Why the call is held whatever the rules say.
    fn must_ask(&self) -> Option<String> {
        let over =
            self.over_budget.first().map(|label| format!("it would exceed the budget {label}"));
        over.or_else(|| self.job.role().edits().map(|_| "a person edited its arguments".to_owned()))
    }

    /// The approval that the call runs under, if it can answer this ruling: enough people gave it,
    /// at the tier that the agent still has, and knew of every budget that the call exceeds.
    fn approval_for(&self, ruling: &Ruling, tier: Tier) -> Option<&Approval> {
        self.approval.as_deref().filter(|approval| {
            ruling.action <= Action::Suggest
                && approval.approvers.len() >= ruling.approvers.into()
                && self.over_budget.is_empty()
                && approval.held.basis == hold::basis(&self.call, tier)
        })
    }

    /// Whether a ruling's class was allowed or approved. An approval of one of a call's reads covers
    /// its others.
    pub fn clears_class(&self, ruling: &Ruling, seen: &Seen) -> bool {
        let covers =
            |class: Class| class == ruling.class || class.is_read() && ruling.class.is_read();
        ruling.action == Action::Allow
            || self
                .approval_for(ruling, seen.standing.tier)
                .is_some_and(|approval| hold::classes(&approval.held).iter().any(covers))
    }

    /// Decides a read as it comes.
    pub fn decide_read(
        &self,
        classes: Classes,
        effect: Effect<'_>,
        what: &str,
    ) -> Result<(), Ending> {
        let seen = self.seen.lock();
        match self.decide(&seen, classes, effect, true) {
            Some(ruling) if !self.clears_class(&ruling, &seen) => {
                Err(Ending::by(&ruling, Shown::Read { what: what.to_owned() }))
            }
            _ => Ok(()),
        }
    }

    fn rule_without_effect(&self, seen: &Seen) -> Option<Ruling> {
        let mut ruling = self.decide(seen, seen.read, Effect::None, false)?;
        ruling.ask_because(self.must_ask());
        Some(ruling)
    }

    /// Decides a call that has ended and shown no effect.
    pub fn decide_without_effect(&self) -> Result<(), Ending> {
        let mut seen = self.seen.lock();
        let Some(ruling) = self.rule_without_effect(&seen) else { return Ok(()) };
        let shown = self.approval.as_ref().and_then(|approval| approval.held.effect.as_deref());
        let as_shown = ruling.action == Action::Allow
            || ruling.class.is_read()
            || shown.is_none_or(|effect| effect == NO_EFFECT);
        if !(as_shown && self.clears_class(&ruling, &seen)) {
            return Err(Ending::by(&ruling, Shown::NoEffect));
        }
        seen.ruling = Some(ruling);
        Ok(())
    }

    /// Whether a call that failed was only a preview: had it ended well, a person would have had to
    /// decide before the agent learnt anything from it.
    pub fn failed_as_preview(&self, seen: &mut Seen) -> bool {
        if seen.ruling.is_some() {
            return false;
        }
        match self.rule_without_effect(seen) {
            Some(ruling) if !self.clears_class(&ruling, seen) => true,
            ruling => {
                seen.ruling = ruling;
                false
            }
        }
    }

    pub fn refresh_standing(&self, book: &mut Book<'_>) -> Result<(), LedgerError> {
        let run = self.seen.lock().standing.run.clone();
        let standing = Standing::read(book, &self.job, &self.subject, &run)?;
        self.seen.lock().standing = standing;
        Ok(())
    }

    /// Marks the run with what the call has read, before any of that gets out. The call's own
    /// record would come too late for calls that run beside it, and never if its process dies.
    pub fn record_reads(&self, book: &mut Book<'_>) -> Result<(), LedgerError> {
        let seen = self.seen.lock();
        if !seen.has_unrecorded_reads() {
            return Ok(());
        }
        let (private, untrusted) = (seen.private, seen.untrusted.clone());
        drop(seen);
        let Subject { call, run, .. } = self.subject.clone();
        book.append(Event::Read { call, run, private, untrusted })?;
        self.refresh_standing(book)
    }

    /// Decides an effect on the ledger as it stands now, reserves for it and records it.
    pub fn permit(
        &self,
        book: &mut Book<'_>,
        proposal: Proposal<'_>,
    ) -> Result<Result<Permit, Ending>, LedgerError> {
        let (core, subject) = (self.core(), &self.subject);
        if let Some(refusal) = core.bars(book, subject, self.job.role())? {
            return Ok(Err(refusal.into()));
        }
        self.refresh_standing(book)?;
        let (ruling, cleared) = self.rule_on(&proposal).unzip();
        let mut wish = Wish { waived: self.waived().to_vec(), ..proposal.wish };
        wish.marks.extend(self.job.terms.marks(self.call.arguments.json()));
        let claim = match self.claim(book, &wish, proposal.also)? {
            Ok(claim) if cleared != Some(false) => claim,
            claimed => {
                return Ok(Err(Ending::of_effect(ruling, &claimed.err().unwrap_or_default())));
            }
        };
        let mut seen = self.seen.lock();
        seen.reserved += &claim.amounts;
        seen.approval_spent |= matches!(proposal.record, belay_ledger::Effect::Request { .. });
        seen.ruling.clone_from(&ruling);
        drop(seen);
        let by_operator = || Decided {
            action: "allow".into(),
            rule: "the operator's own call".into(),
            class: proposal.observed.to_string(),
        };
        self.record_reads(book)?;
        book.append(Event::Effect(Box::new(EffectRecord {
            subject: subject.clone(),
            effect: proposal.record,
            digest: proposal.digest,
            decision: ruling.map_or_else(by_operator, |ruling| ruling.record()),
            approvers: self
                .approval
                .as_ref()
                .map(|approval| approval.approvers.clone())
                .unwrap_or_default(),
            trace: self.job.trace,
            claim,
        })))?;
        Ok(Ok(Permit(())))
    }

    /// The ruling on an effect, and whether the effect may go on under it.
    fn rule_on(&self, proposal: &Proposal<'_>) -> Option<(Ruling, bool)> {
        let seen = self.seen.lock();
        let mut ruling = self.decide(&seen, proposal.observed, proposal.effect, false)?;
        let standing = &seen.standing;
        ruling.ask_because(
            standing.hold.as_ref().map(|why| format!("an alert holds this agent's effects: {why}")),
        );
        ruling.ask_because(
            standing
                .repeats
                .as_ref()
                .map(|call| format!("it repeats {call}, whose outcome is unknown")),
        );
        ruling.ask_because(self.must_ask());
        let shown = self.approval.as_ref().and_then(|approval| approval.held.effect.as_ref());
        let as_shown = match shown {
            // An approved request covers the file changes that follow it, and no other request.
            Some(_) if seen.approval_spent => {
                matches!(proposal.record, belay_ledger::Effect::Files { .. })
            }
            Some(_) if shown == proposal.digest.as_ref() => true,
            Some(_) => {
                ruling.ask_because(Some("its effect is not the one that was approved".to_owned()));
                false
            }
            None => false,
        };
        let cleared = ruling.action == Action::Allow
            || as_shown && self.approval_for(&ruling, standing.tier).is_some();
        Some((ruling, cleared))
    }
}
