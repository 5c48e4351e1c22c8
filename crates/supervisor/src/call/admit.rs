//! Deciding a call and reserving its budget, in one transaction.

use std::sync::Arc;
use std::time::Duration;

use belay_ledger::{
    Amounts, Approval, ApprovalState, Book, Code, Event, LedgerError, Quantity, Started, Subject,
    Wish, money_to_units,
};
use belay_policy::{Action, Classes, Effect};

use super::Step;
use super::decide::{Ending, Standing};
use super::flight::Flight;
use super::hold::{self, Shown};
use super::job::{Job, Role, Runnable, Unfit};
use super::settle::{self, Turned};
use crate::Refusal;
use crate::budgets::Over;

/// What a call is given ahead of need. Most calls stay within it, and so make no other
/// transaction until they end.
const TIME_NEEDED: Duration = Duration::from_millis(1);
const TIME_ADVANCE: Duration = Duration::from_secs(1);
pub(super) const BYTES_ADVANCE: u64 = 1 << 20;

/// `Err` is a call that ends here, and has been recorded.
type Admitted = Result<Arc<Flight>, Step>;

pub(super) async fn admit((job, runnable): (Box<Job>, Result<Runnable, Unfit>)) -> Admitted {
    let (core, cancel) = (job.core().clone(), job.attempt.request.cancel.clone());
    let give_up = || cancel.is_cancelled();
    let admitted = core
        .ledger
        .submit_in(job.terms.lanes.clone(), give_up, move |book| enter(book, job, runnable))
        .await;
    admitted.unwrap_or_else(|error| {
        core.notice(&format!("a call was refused, and that could not be recorded: {error}"));
        Err(Step::Done(Err(error.into())))
    })
}

fn enter(
    book: &mut Book<'_>,
    job: Box<Job>,
    runnable: Result<Runnable, Unfit>,
) -> Result<Admitted, LedgerError> {
    let core = job.core().clone();
    let run = match job.attempt.caller.join(book, &core.state.flags)? {
        Ok(run) => run,
        Err(cause) => {
            return Ok(Err(Step::Done(Err(Refusal::unavailable(
                "its run cannot be joined",
                cause,
            )))));
        }
    };
    let awaited = match job.role().is_agent() && job.role().edits().is_none() && runnable.is_ok() {
        true => hold::awaited(book, &job, &run.run)?,
        false => None,
    };
    // No record may come between this id and the first record of its call.
    let call = book.next_id('c').into();
    let subject = Subject {
        call,
        run: run.run.clone(),
        agent: run.agent.clone(),
        tool: job.tool_name.clone(),
    };
    let cancel = job.attempt.request.cancel.child_token();
    let in_flight = core.calls.enter(subject.clone(), cancel.clone());
    let turn_away =
        |book: &mut Book<'_>, turned| settle::turn_away(book, &job, &subject, turned).map(Err);

    if let Some(refusal) = core.bars(book, &subject, job.role())? {
        return turn_away(book, Turned::Ended(refusal.into()));
    }
    let runnable = match runnable {
        Ok(runnable) => runnable,
        Err(Unfit { refusal, unlisted }) => {
            return turn_away(
                book,
                Turned::Ended(Ending::Refused { refusal, decision: None, stops: unlisted }),
            );
        }
    };
    if let Role::Compensating { of, .. } = job.role()
        && let Some(why) = crate::compensate::bars_another_try(book, of)?
    {
        return turn_away(book, Turned::Ended(Refusal::new(Code::Conflict, why).into()));
    }
    let standing = Standing::read(book, &job, &subject, &run)?;
    let (approval, stale) = match awaited {
        Some(approval) if !is_ready(&approval, &job) => {
            return turn_away(book, Turned::Answered(approval));
        }
        Some(approval) if approval.held.basis != hold::basis(&runnable, standing.tier) => {
            (None, Some(approval))
        }
        Some(approval) if approval.held.args != job.args && job.attempt.edited => {
            (None, Some(approval))
        }
        Some(approval) if approval.held.args != job.args => {
            let args = book.value(&approval.held.args)?.unwrap_or_default();
            return Ok(Err(Step::Edited { approval: approval.held.id, args }));
        }
        approval => (approval, None),
    };
    let void_stale = |book: &mut Book<'_>| {
        let why = hold::BASIS_CHANGED.to_owned();
        stale.map_or(Ok(()), |it| book.append(Event::Voided { approval: it.held.id, why }))
    };
    if (job.role().approval().is_some() || job.attempt.edited) && approval.is_none() {
        let refusal =
            Refusal::new(Code::Denied, format!("The approval is void: {}.", hold::BASIS_CHANGED));
        let refused = turn_away(book, Turned::Ended(refusal.into()))?;
        return void_stale(book).map(|()| refused);
    }
    let replay = approval.as_ref().and_then(|approval| approval.held.replay.as_ref());
    let replay = replay.map(|replay| book.value(replay)).transpose()?.flatten();
    let replay = replay.map(serde_json::from_value).transpose()?;

    let mut flight =
        Flight::new(job, runnable, subject, in_flight, cancel, standing, approval, replay);
    let admitted = match reserve(book, &mut flight)? {
        Ok(()) => Ok(Arc::new(flight)),
        Err(ending) => Err(settle::turn_away_flight(book, &flight, ending)?),
    };
    void_stale(book).map(|()| admitted)
}

/// Whether the call that an approval covers may run now.
fn is_ready(approval: &Approval, job: &Job) -> bool {
    let may_run = !approval.held.suggestion || job.role().approval().is_some();
    matches!(approval.state, ApprovalState::Granted) && may_run
}

/// The first decision, and the reservation that lets the call start.
fn reserve(book: &mut Book<'_>, flight: &mut Flight) -> Result<Result<(), Ending>, LedgerError> {
    let decision = flight.decide(&flight.seen.lock(), Classes::default(), Effect::Unknown, false);
    if let Some(decision) = &decision {
        flight.unapproved = decision.action != Action::Allow && flight.approval.is_none();
        let ending = match decision.action {
            _ if decision.provisional => None,
            Action::Block | Action::Stop => Some(Ending::by(decision, Shown::NotRun)),
            _ if decision.class.is_read()
                && !flight.clears_class(decision, &flight.seen.lock()) =>
            {
                Some(Ending::by(decision, Shown::NotRun))
            }
            _ => None,
        };
        if let Some(ending) = ending {
            return Ok(Err(ending));
        }
    }

    let spend = money_to_units(flight.price().decimal()).saturating_add(flight.amount_units());
    let reads_files = !flight.call.tool.plugin.profile.mounts.is_empty();
    let mut wish = Wish {
        need: Amounts::of(Quantity::Calls, 1u8)
            .with(Quantity::Spend, spend)
            .with(Quantity::Time, TIME_NEEDED.as_micros()),
        advance: Amounts::of(Quantity::Time, TIME_ADVANCE.as_micros())
            .with(Quantity::BytesRead, if reads_files { BYTES_ADVANCE } else { 0 }),
        marks: flight.job.terms.marks(flight.call.arguments.json()),
        waived: flight.waived().to_vec(),
    };
    let mut claimed = flight.claim(book, &wish, None)?;
    // Where the money leaves with the effect, a preview spends nothing and can show what it is for.
    // Any other price is for the plugin's own work, which a preview would do unpaid.
    if let Err(over) = &claimed
        && (flight.call.amount.is_some() || flight.call.tool.classes.has_effect())
        && over.iter().all(|over: &Over| over.asks && over.is_spend)
    {
        flight.over_budget = over.iter().map(|over| over.label.clone()).collect();
        flight.unapproved = true;
        wish.need[Quantity::Spend] = 0;
        claimed = flight.claim(book, &wish, None)?;
    }
    let mut claim = match claimed {
        Ok(claim) => claim,
        Err(over) => return Ok(Err(Ending::over(&over, Shown::NotRun))),
    };
    // A call that will surely be held has reached nobody yet, so it widens no scope.
    if flight.unapproved {
        claim.marks.clear();
    }

    let seen = flight.seen.get_mut();
    seen.reserved = claim.amounts;
    seen.used = wish.need.with(Quantity::Time, 0u8);
    seen.prepaid = wish.need[Quantity::Spend];
    let job = &flight.job;
    book.keep(&job.args, job.args_text.as_deref())?;
    book.append(Event::Start(Started {
        subject: flight.subject.clone(),
        args: job.args.clone(),
        process: job.core().presence.name.clone(),
        plugin: flight.call.tool.plugin.digest.clone(),
        trace: job.trace,
        claim,
        approval: flight.approval.as_ref().map(|approval| approval.held.id.clone()),
    }))?;
    if let Role::Compensating { of, .. } = job.role() {
        let (call, by) = (flight.subject.call.clone(), job.attempt.caller.by.clone());
        book.append(Event::Compensation { of: of.clone(), call, by })?;
    }
    Ok(Ok(()))
}
