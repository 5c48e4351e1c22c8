//! Recording how a call ended, and settling its budget. Every way out passes here.

use std::sync::Arc;

use belay_ledger::{
    Amounts, Approval, ApprovalState, Book, Code, Content, Ended, Event, LedgerError, Quantity,
    StopScope, Subject, Undo, Wish, money_to_units,
};
use serde_json::Value;
use serde_json::value::to_raw_value;

use super::decide::Ending;
use super::flight::Flight;
use super::job::{Job, Role};
use super::run::Conclusion;
use super::{Reply, Step, hold};
use crate::Refusal;
use crate::monitor::Monitor;
use crate::stop::Target;
use crate::text::clip;

/// The most characters of a refusal that its record keeps.
const MESSAGE_LIMIT: usize = 2000;

/// Why a call is not let in.
pub(super) enum Turned {
    Ended(Ending),
    /// It repeats a held call, whose approval has the answer.
    Answered(Box<Approval>),
}

impl Job {
    pub fn monitor<'a>(&'a self, subject: &'a Subject) -> Option<Monitor<'a>> {
        let loaded = self.loaded.as_deref().filter(|_| self.role().is_agent())?;
        Some(Monitor { core: self.core(), loaded, agent: &subject.agent, run: Some(&subject.run) })
    }

    /// The record of a call that never started. It counts as a call where the budgets have room.
    fn unstarted(
        &self,
        book: &mut Book<'_>,
        subject: &Subject,
        ending: Option<&Ending>,
    ) -> Result<Box<Ended>, LedgerError> {
        let one = Amounts::of(Quantity::Calls, 1u8);
        let counting = self
            .terms
            .caps
            .iter()
            .filter(|cap| matches!(cap.limit, belay_ledger::Limit::Amount(..)));
        let fits =
            book.claim(counting, &subject.run, &Wish { need: one, ..Wish::default() })?.is_ok();
        // An agent that is stopped or out of calls must not be able to fill the disk.
        let keeps_arguments = match ending {
            Some(Ending::Held(_) | Ending::Refused { stops: true, .. }) => true,
            Some(Ending::Refused { refusal, .. }) => fits && refusal.code != Code::Stopped,
            None => false,
        };
        if keeps_arguments {
            book.keep(&self.args, self.args_text.as_deref())?;
        }
        let tool = self.loaded.as_ref().and_then(|loaded| loaded.tool(&self.attempt.request.tool));
        Ok(Box::new(Ended {
            no_such_tool: tool.is_none(),
            used: if fits { one } else { Amounts::default() },
            ..Ended::new(subject.clone(), self.args.clone(), self.trace)
        }))
    }

    /// Appends a call's last record, then `also`, and lets the monitor see it.
    fn finish(
        &self,
        book: &mut Book<'_>,
        mut ended: Box<Ended>,
        outcome: &mut Result<Reply, Refusal>,
        also: Vec<Event>,
    ) -> Result<(), LedgerError> {
        if let Err(refusal) = outcome {
            refusal.call = Some(ended.subject.call.to_string());
            refusal.sent.clone_from(&ended.sent);
            ended.code = Some(refusal.code);
            ended.message = Some(clip(&refusal.message, MESSAGE_LIMIT).into_owned());
            ended.detail =
                refusal.detail.as_ref().map(|detail| clip(detail, MESSAGE_LIMIT).into_owned());
            ended.approval = refusal.approval.clone().or(ended.approval);
            match refusal.code {
                Code::Trapped | Code::Timeout | Code::OverLimit => ended.used[Quantity::Faults] = 1,
                Code::ToolError | Code::PendingApproval | Code::Suggested | Code::Conflict => {}
                // What a stop refuses is no news, and must not raise alerts of its own.
                Code::Stopped => {}
                _ => ended.used[Quantity::Refusals] = 1,
            }
        }
        let subject = ended.subject.clone();
        let monitor = self.monitor(&subject);
        let signs = monitor.as_ref().map(|monitor| monitor.signs(book, &ended)).transpose()?;
        book.append(Event::Call(ended))?;
        also.into_iter().try_for_each(|event| self.core().announce(book, event))?;
        monitor.zip(signs).map_or(Ok(()), |(monitor, signs)| monitor.after_call(book, &signs))
    }

    fn refuse(
        &self,
        book: &mut Book<'_>,
        mut ended: Box<Ended>,
        ending: Ending,
        also: Vec<Event>,
    ) -> Result<Step, LedgerError> {
        let (refusal, stops) = match ending {
            Ending::Refused { refusal, decision, stops } => {
                ended.decision = decision.or(ended.decision);
                (refusal, stops)
            }
            Ending::Held(_) => (Refusal::new(Code::Blocked, NEEDS_PERSON_TOO_LATE), false),
        };
        let (subject, reason) = (ended.subject.clone(), refusal.detail.clone().unwrap_or_default());
        let mut outcome = Err(refusal);
        self.finish(book, ended, &mut outcome, also)?;
        if stops {
            let core = self.core();
            let scope = StopScope { run: Some(subject.run.to_string()), ..StopScope::default() };
            core.stop_from_within(
                book,
                scope,
                "policy",
                format!("{} called {}: {reason}", subject.agent, subject.tool),
            )?;
        }
        Ok(match outcome {
            Err(refusal)
                if refusal.code == Code::PendingApproval && matches!(self.role(), Role::Agent) =>
            {
                Step::Held(refusal)
            }
            outcome => Step::Done(outcome),
        })
    }
}

const NEEDS_PERSON_TOO_LATE: &str = "The call's next step needs a person's approval, but it has already sent a request and so cannot be run again. That step was not taken, and no file was changed. Tell the user.";

const AWAITS_MERGE: &str =
    "Only this run sees these file changes until a person reviews and merges them.";

const FAILED_AS_PREVIEW: &str = "The call needs a person's approval, and it failed in its preview, so nobody was asked. Check its arguments.";

fn edit_note(approval: &Approval, book: &Book<'_>) -> Result<Option<String>, LedgerError> {
    let held = &approval.held;
    if held.key == Subject::key(&held.subject.tool, &held.args) {
        return Ok(None);
    }
    Ok(Some(format!(
        "A person changed the arguments before this ran, to: {}",
        book.value(&held.args)?.unwrap_or_default()
    )))
}

/// What the agent is told beside a result.
fn note(edited: Option<String>, unmerged: bool) -> Option<String> {
    let notes = edited.into_iter().chain(unmerged.then(|| AWAITS_MERGE.to_owned()));
    notes.reduce(|first, second| format!("{first} {second}"))
}

/// Records a call that is not let in.
pub(super) fn turn_away(
    book: &mut Book<'_>,
    job: &Job,
    subject: &Subject,
    turned: Turned,
) -> Result<Step, LedgerError> {
    let approval = match turned {
        Turned::Ended(ending) => {
            let ended = job.unstarted(book, subject, Some(&ending))?;
            return job.refuse(book, ended, ending, Vec::new());
        }
        Turned::Answered(approval) => approval,
    };
    let mut ended = job.unstarted(book, subject, None)?;
    let id = &approval.held.id;
    ended.approval = Some(id.clone());
    let told = Vec::from_iter(
        matches!(job.role(), Role::Agent).then(|| Event::Answered { approval: id.clone() }),
    );
    let refusal = match &approval.state {
        ApprovalState::Denied { reason, .. } => {
            let reason = reason
                .as_ref()
                .map(|reason| format!(" Their reason: {reason}"))
                .unwrap_or_default();
            Refusal::new(
                Code::Denied,
                format!(
                    "A person denied this call, and nothing was done. Do not repeat it.{reason}"
                ),
            )
        }
        ApprovalState::Expired => Refusal::new(
            Code::Denied,
            "The approval for this call expired, and nothing was done. Ask the user before you try again.",
        ),
        ApprovalState::Done { ended: done } => match (done.code, &done.result) {
            (None, Some(result)) => {
                let result = book.value(result)?.unwrap_or_default();
                let (call, run) = (done.subject.call.clone(), subject.run.clone());
                let files_changed = done.used.count(Quantity::FilesChanged);
                let unmerged = book.call(&call)?.iter().any(|entry| {
                    matches!(&entry.record.event, Event::Effect(it) if it.effect.is_unmerged())
                });
                let note = note(edit_note(&approval, book)?, unmerged);
                ended.result.clone_from(&done.result);
                let mut outcome = Ok(Reply {
                    call,
                    run,
                    text: to_raw_value(&result)?,
                    result,
                    note,
                    files_changed,
                    unmerged,
                    preview: None,
                });
                job.finish(book, ended, &mut outcome, told)?;
                return Ok(Step::Done(outcome));
            }
            (code, _) => {
                let refusal = Refusal::new(
                    code.unwrap_or(Code::Unavailable),
                    done.message.clone().unwrap_or_default(),
                );
                let step = job.refuse(book, ended, refusal.approval(id).into(), told)?;
                return Ok(match step {
                    Step::Done(Err(refusal)) => {
                        Step::Done(Err(Refusal { sent: done.sent.clone(), ..refusal }))
                    }
                    step => step,
                });
            }
        },
        _ => return job.refuse(book, ended, hold::pending(&approval.held).into(), Vec::new()),
    };
    job.refuse(book, ended, refusal.approval(id).into(), told)
}

/// Records a call that was decided, and may not start.
pub(super) fn turn_away_flight(
    book: &mut Book<'_>,
    flight: &Flight,
    ending: Ending,
) -> Result<Step, LedgerError> {
    let ended = flight.job.unstarted(book, &flight.subject, Some(&ending))?;
    flight.end_without_result(book, ended, ending, None, Vec::new())
}

pub(super) async fn settle(flight: Arc<Flight>, conclusion: Conclusion) -> Step {
    flight.in_flight.done_acting();
    let (core, settled) = (flight.job.core().clone(), flight.clone());
    let spent = flight.started.elapsed();
    let step = core
        .ledger
        .submit_in(
            flight.job.terms.lanes.clone(),
            || false,
            move |book| settled.record(book, conclusion, spent),
        )
        .await;
    step.unwrap_or_else(|error| {
        let seen = flight.seen.lock();
        core.notice(&format!("the end of {} could not be recorded: {error}", flight.subject.call));
        let sent: Vec<_> = seen.sent.iter().map(|(_, sent)| sent.clone()).collect();
        let refusal = match seen.used[Quantity::FilesChanged] > 0 || !sent.is_empty() {
            true => Refusal::new(Code::OutcomeUnknown, "The call had its effects, but its end could not be recorded, so its result is withheld. Do not repeat it; tell the user.").detail(error),
            false => error.into(),
        };
        Step::Done(Err(Refusal { sent, ..refusal }))
    })
}

impl Flight {
    fn record(
        &self,
        book: &mut Book<'_>,
        conclusion: Conclusion,
        spent: std::time::Duration,
    ) -> Result<Step, LedgerError> {
        let Conclusion { outcome, preview, replay } = conclusion;
        let outcome = outcome.map_err(|ending| self.unless_preview(ending));
        let mut ended = self.ended(&outcome, spent);
        if self.is_written_off(book) {
            // It is not charged twice. The count of files stays, since it marks the call as having had an effect.
            let files_changed = ended.used[Quantity::FilesChanged];
            ended.used -= &self.seen.lock().reserved;
            ended.used[Quantity::FilesChanged] = files_changed;
        }
        let told = self.approval.as_ref().filter(|_| matches!(self.job.role(), Role::Agent));
        let told = Vec::from_iter(
            told.map(|approval| Event::Answered { approval: approval.held.id.clone() }),
        );
        ended.undo = self.undo(book, &ended, outcome.as_ref().ok())?;
        let result = match outcome {
            Ok(result) => result,
            Err(ending) => {
                return self.end_without_result(
                    book,
                    ended,
                    self.unless_unknown(ending),
                    replay.as_ref(),
                    told,
                );
            }
        };
        // What a call read stays out of the ledger, but for a short result or one still needed.
        let text = to_raw_value(&result)?;
        let content = Content::written_as(&result, text.get());
        if self.approval.is_some() || !ended.sent.is_empty() {
            book.keep(&content, Some(text.get()))?;
        }
        ended.result = Some(content);
        let edited =
            self.approval.as_ref().map(|approval| edit_note(approval, book)).transpose()?;
        let unmerged = self.seen.lock().unmerged;
        let mut outcome = Ok(Reply {
            call: self.subject.call.clone(),
            run: self.subject.run.clone(),
            result,
            text,
            note: note(edited.flatten(), unmerged),
            unmerged,
            files_changed: ended.used.count(Quantity::FilesChanged),
            preview,
        });
        self.job.finish(book, ended, &mut outcome, told)?;
        Ok(Step::Done(outcome))
    }

    /// The call's record, with what it used.
    fn ended(&self, outcome: &Result<Value, Ending>, spent: std::time::Duration) -> Box<Ended> {
        let mut seen = self.seen.lock();
        let sent: Vec<_> = seen.sent.iter().map(|(_, sent)| sent.clone()).collect();
        let was_preview =
            sent.is_empty() && (seen.withheld || matches!(outcome, Err(Ending::Held(_))));
        let mut used = seen.used;
        used[Quantity::Time] = spent.as_micros().min(seen.reserved[Quantity::Time]);
        used[Quantity::Denials] =
            (seen.strayed || (outcome.is_err() && !seen.denials.is_empty())).into();
        let price = money_to_units(self.price().decimal());
        let released = match outcome {
            _ if was_preview => seen.prepaid,
            Err(_) if sent.is_empty() => seen.prepaid.saturating_sub(price),
            _ => 0,
        };
        used[Quantity::Spend] = used[Quantity::Spend].saturating_sub(released);
        Box::new(Ended {
            used,
            sent,
            ran: !was_preview,
            in_doubt: was_preview && seen.reported,
            decision: seen.ruling.as_ref().map(|ruling| ruling.record()),
            approval: self.approval.as_ref().map(|approval| approval.held.id.clone()),
            untrusted: seen.untrusted.clone(),
            private: seen.private,
            hosts: std::mem::take(&mut seen.hosts),
            denials: std::mem::take(&mut seen.denials),
            logs: std::mem::take(&mut seen.logs),
            ..Ended::new(self.subject.clone(), self.job.args.clone(), self.job.trace)
        })
    }

    /// The agent gets nothing from a preview, so no words that the plugin had a say in.
    fn unless_preview(&self, ending: Ending) -> Ending {
        let Ending::Refused { mut refusal, decision, stops } = ending else { return ending };
        let mut seen = self.seen.lock();
        seen.withheld = self.failed_as_preview(&mut seen);
        let quotes_plugin = decision.is_none()
            && matches!(
                refusal.code,
                Code::ToolError | Code::Trapped | Code::Blocked | Code::Conflict
            );
        if seen.withheld && quotes_plugin {
            refusal = Refusal::new(refusal.code, FAILED_AS_PREVIEW).detail(refusal.in_full());
        }
        Ending::Refused { refusal, decision, stops }
    }

    /// A request with no answer matters more than whatever ended the call.
    fn unless_unknown(&self, ending: Ending) -> Ending {
        if !self.has_unknown_outcome() {
            return ending;
        }
        let (refusal, decision, stops) = match ending {
            Ending::Refused { refusal, decision, stops } => (refusal, decision, stops),
            Ending::Held(_) => (Refusal::new(Code::Blocked, NEEDS_PERSON_TOO_LATE), None, false),
        };
        let message = "A request left and no answer came, so it may or may not have taken effect. No file was changed. Find out before you repeat the call; a repeat waits for a person.";
        let refusal = Refusal::new(Code::OutcomeUnknown, message).detail(refusal);
        Ending::Refused { refusal, decision, stops }
    }

    fn undo(
        &self,
        book: &mut Book<'_>,
        ended: &Ended,
        result: Option<&Value>,
    ) -> Result<Option<Undo>, LedgerError> {
        let undo = self.call.tool.undo.as_ref().filter(|_| !ended.sent.is_empty());
        let Some((undo, tool)) =
            undo.and_then(|undo| Some((undo, self.call.loaded.tool(&undo.tool)?)))
        else {
            return Ok(None);
        };
        let result = result.and_then(|result| result.get("result")).unwrap_or(&Value::Null);
        let args = match undo.arguments(self.call.arguments.json(), result) {
            Ok(args) => Ok(book.store_value(&args)?),
            Err(fault) => Err(fault.cause),
        };
        Ok(Some(Undo {
            tool: undo.tool.clone(),
            plugin: tool.plugin.name.clone(),
            digest: tool.plugin.digest.to_string(),
            args,
        }))
    }

    fn end_without_result(
        &self,
        book: &mut Book<'_>,
        mut ended: Box<Ended>,
        ending: Ending,
        replay: Option<&belay_sandbox::Replay>,
        told: Vec<Event>,
    ) -> Result<Step, LedgerError> {
        let core = self.core();
        let mut ask = match ending {
            // A stop that has voided the approvals must not miss one made just after.
            Ending::Held(_)
                if core.state.flags.stops_with(book, &Target::of(&core.name, &self.subject)) =>
            {
                return self.job.refuse(book, ended, Refusal::stopped().into(), told);
            }
            Ending::Held(ask) if ended.sent.is_empty() => ask,
            mut ending => {
                if let (Ending::Refused { refusal, .. }, Some(approval)) =
                    (&mut ending, &self.approval)
                    && let Some(note) = edit_note(approval, book)?
                {
                    refusal.message = format!("{} {note}", refusal.message);
                }
                return self.job.refuse(book, ended, ending, told);
            }
        };
        ended.decision = Some(ask.decision.clone());
        let used_up = self.approval.as_deref().map(|Approval { held, .. }| {
            let why = match (&held.effect, &ask.effect) {
                (Some(shown), Some(now)) if shown != now => "its effect was not the one shown",
                _ => "the call went on to need another approval",
            };
            ask.decision.rule += &format!("; this replaces {}, since {why}", held.id);
            Event::Voided { approval: held.id.clone(), why: why.to_owned() }
        });
        // The approval's record follows the call's own, which already names it.
        let id = book.id_after_next('a');
        let (refusal, held) = match self.write_up(book, *ask, replay, id)? {
            Ok(held) => (hold::pending(&held), Some(Event::Held(Box::new(held)))),
            Err(refusal) => (refusal, None),
        };
        let replaced = match (self.job.role().replaces(), &held) {
            (Some(approval), Some(_)) => {
                if !book.approval(approval)?.is_some_and(|approval| approval.is_open()) {
                    let refusal = Refusal::new(
                        Code::Conflict,
                        format!("{approval} was decided while it was being edited."),
                    );
                    return self.job.refuse(book, ended, refusal.into(), told);
                }
                Some(Event::Voided {
                    approval: approval.clone(),
                    why: "a person edited its arguments".to_owned(),
                })
            }
            _ => None,
        };
        self.job.refuse(
            book,
            ended,
            refusal.into(),
            held.into_iter().chain(used_up).chain(replaced).collect(),
        )
    }
}
