//! A call in flight: what it has been seen to do, and what it has drawn from its budgets.

use std::collections::{BTreeSet, HashSet};
use std::time::{Duration, Instant};

use belay_files::Halt;
use belay_ledger::{
    Amounts, Approval, Book, Cap, Claim, Denial, Event, LedgerError, Quantity, Sent, Subject, Wish,
    money_to_units,
};
use belay_policy::{Classes, Money, Mount};
use belay_sandbox::Replay;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::admit::BYTES_ADVANCE;
use super::decide::{Ending, Ruling, Standing};
use super::hold::Shown;
use super::job::{Job, Runnable};
use super::send::Tickets;
use crate::Refusal;
use crate::budgets::Over;
use crate::stop::InFlight;
use crate::supervisor::Core;
use crate::trust::Tape;

/// The most of each list that a call's record holds.
pub(super) const LIST_LIMIT: usize = 20;

pub(super) struct Flight {
    pub job: Box<Job>,
    pub call: Runnable,
    pub subject: Subject,
    pub in_flight: InFlight,
    pub cancel: CancellationToken,
    /// The approval that it runs under, with the seed and clock of its preview.
    pub approval: Option<Box<Approval>>,
    pub replay: Option<Replay>,
    /// It was known from the start to need a person, so the agent must learn nothing from it.
    pub unapproved: bool,
    /// The spend budgets that only a person can let it exceed.
    pub over_budget: Vec<String>,
    pub started: Instant,
    pub seen: Mutex<Seen>,
    /// Its inputs, if it is one of the few calls that are recorded for the gate.
    pub tape: Mutex<Option<Box<Tape>>>,
}

/// What a call has been seen to do so far.
#[derive(Default)]
pub(super) struct Seen {
    pub standing: Standing,
    pub used: Amounts,
    pub reserved: Amounts,
    /// The price and amount, which are counted as used from the start.
    pub prepaid: u128,
    /// Why belay ended the call. The first reason stands.
    pub ending: Option<Ending>,
    /// It failed as a preview, and the agent was not told how.
    pub withheld: bool,
    /// The agent was told of its progress.
    pub reported: bool,
    pub ruling: Option<Ruling>,
    pub untrusted: Vec<String>,
    pub private: bool,
    /// The classes of its reads.
    pub read: Classes,
    pub files_read: HashSet<String>,
    /// Both names of all that it moved or linked, where a rule could care.
    pub renamed: BTreeSet<String>,
    pub hosts: Vec<String>,
    pub tickets: Tickets,
    /// The effect requests that were let through, by ticket, less those that never left.
    pub sent: Vec<(u64, Sent)>,
    /// The request that the approval showed has been let through.
    pub approval_spent: bool,
    /// Its file changes joined the run's unmerged work.
    pub unmerged: bool,
    pub denials: Vec<Denial>,
    /// It tried to reach a path or URL outside all that it was granted.
    pub strayed: bool,
    pub logs: Vec<String>,
}

/// Adds to a list of a record, unless it is full or has the item.
pub(super) fn note<T: PartialEq>(list: &mut Vec<T>, item: impl FnOnce() -> T) {
    if list.len() < LIST_LIMIT {
        let item = item();
        if !list.contains(&item) {
            list.push(item);
        }
    }
}

impl Flight {
    #[expect(clippy::too_many_arguments, reason = "admission makes each of these in turn")]
    pub fn new(
        job: Box<Job>,
        call: Runnable,
        subject: Subject,
        in_flight: InFlight,
        cancel: CancellationToken,
        standing: Standing,
        approval: Option<Box<Approval>>,
        replay: Option<Replay>,
    ) -> Self {
        let (seen, started) = (Mutex::new(Seen { standing, ..Seen::default() }), Instant::now());
        Self {
            job,
            call,
            subject,
            in_flight,
            cancel,
            approval,
            replay,
            unapproved: false,
            over_budget: Vec::new(),
            started,
            seen,
            tape: Mutex::default(),
        }
    }

    pub fn core(&self) -> &Core {
        self.job.core()
    }

    pub fn on_tape(&self, note: impl FnOnce(&mut Tape, &[Mount])) {
        if let Some(tape) = &mut *self.tape.lock() {
            note(tape, &self.call.tool.plugin.profile.mounts);
        }
    }

    pub fn time_limit(&self) -> Duration {
        self.call.tool.plugin.limits.time
    }

    pub fn price(&self) -> Money {
        self.call.tool.price
    }

    pub fn amount_units(&self) -> u128 {
        self.call.amount.map_or(0, |amount| money_to_units(amount.decimal()))
    }

    /// The budgets that a person let this call exceed.
    pub fn waived(&self) -> &[String] {
        self.approval.as_ref().map_or(&[], |approval| &approval.held.over_budget)
    }

    /// Ends the call.
    pub fn halt(&self, ending: impl Into<Ending>) -> Halt {
        self.seen.lock().ending.get_or_insert_with(|| ending.into());
        self.cancel.cancel();
        Halt
    }

    /// Whether it was cancelled, stopped or has run out of time.
    pub fn is_over(&self) -> bool {
        self.cancel.is_cancelled() || self.started.elapsed() >= self.time_limit()
    }

    /// Checks a wish against the call's budgets and `also`. A budget that nobody can waive is first.
    pub fn claim(
        &self,
        book: &mut Book<'_>,
        wish: &Wish,
        also: Option<&Cap>,
    ) -> Result<Result<Claim, Vec<Over>>, LedgerError> {
        let terms = &self.job.terms;
        let run_since = self.seen.lock().standing.run_since;
        let mut over = terms.closed(book.now(), run_since, self.waived());
        match book.claim(terms.caps.iter().chain(also), &self.subject.run, wish)? {
            Ok(claim) if over.is_empty() => return Ok(Ok(claim)),
            Ok(_) => {}
            Err(exceeded) => over.extend(exceeded.into_iter().map(Over::from)),
        }
        over.sort_by_key(|over| over.asks);
        Ok(Err(over))
    }

    /// Whether its fleet took this process for dead, and ended the call with all that it had reserved.
    pub fn is_written_off(&self, book: &Book<'_>) -> bool {
        book.node().is_some() && !book.root().open_calls.contains_key(&self.subject.call)
    }

    /// Reserves more, as a record of its own.
    pub fn reserve(
        &self,
        book: &mut Book<'_>,
        wish: Wish,
        also: Option<&Cap>,
    ) -> Result<Result<(), Ending>, LedgerError> {
        if self.is_written_off(book) {
            return Ok(Err(Refusal::cut_off_from_fleet().into()));
        }
        let wish = Wish { waived: self.waived().to_vec(), ..wish };
        let claim = match self.claim(book, &wish, also)? {
            Ok(claim) => claim,
            Err(over) => return Ok(Err(Ending::over(&over, Shown::CutShort))),
        };
        self.seen.lock().reserved += &claim.amounts;
        book.append(Event::Reserve { call: self.subject.call.clone(), claim }).map(Ok)
    }

    /// A transaction for code that cannot await. A stop or the deadline ends its wait for a lock.
    pub fn transact<T>(
        &self,
        work: impl FnOnce(&mut Book<'_>) -> Result<Result<T, Ending>, LedgerError>,
    ) -> Result<T, Ending> {
        let work = |book: &mut Book<'_>| match self.is_written_off(book) {
            true => Ok(Err(Refusal::cut_off_from_fleet().into())),
            false => work(book),
        };
        let outcome = self.core().ledger.write_in(&self.job.terms.lanes, |_| self.is_over(), work);
        outcome.map_err(|error| self.cut_off().unwrap_or_else(|| error.into()))?
    }

    /// Why it cannot go on, if it was cancelled, stopped or has run out of time.
    pub fn cut_off(&self) -> Option<Refusal> {
        if self.core().lease.has_lapsed() {
            return Some(Refusal::cut_off_from_fleet());
        }
        self.is_over().then(|| match self.cancel.is_cancelled() {
            true if self.in_flight.was_stopped() => Refusal::stopped(),
            true => Refusal::cancelled(),
            false => super::run::timeout(self.time_limit()),
        })
    }

    /// Counts bytes before they flow, and reserves more when the advance runs out.
    pub fn draw(&self, quantity: Quantity, count: u64) -> Result<(), Halt> {
        loop {
            let mut seen = self.seen.lock();
            let (used, reserved) =
                (seen.used[quantity] + u128::from(count), seen.reserved[quantity]);
            if used <= reserved {
                seen.used[quantity] = used;
                return Ok(());
            }
            drop(seen);
            let advance = Amounts::of(quantity, used.max(BYTES_ADVANCE.into()));
            let wish =
                Wish { need: Amounts::of(quantity, used - reserved), advance, ..Wish::default() };
            self.transact(|book| self.reserve(book, wish, None))
                .map_err(|ending| self.halt(ending))?;
        }
    }
}
