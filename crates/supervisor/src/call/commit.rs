//! Deciding a call's file changes, and committing them.

use std::sync::Arc;
use std::time::Duration;

use belay_files::{Changes, CommitError, CommitLock, Diff, Origin, Stage};
use belay_ledger::{Amounts, Code, Mark, Quantity, Wish};
use belay_policy::{Class, Effect};
use serde_json::Value;

use super::decide::{Ending, Proposal};
use super::flight::{Flight, LIST_LIMIT};
use super::hold::Shown;
use crate::Refusal;
use crate::budgets::FILES;

/// A commit this small takes less time than handing it to another thread and back.
const QUICK_BYTES: u64 = 256 << 10;
const QUICK_FILES: u64 = 8;

const LOCK_POLL: Duration = Duration::from_millis(1);

pub(super) enum Uncommitted {
    Ended(Ending),
    Failed(CommitError),
}

impl From<Ending> for Uncommitted {
    fn from(ending: Ending) -> Self {
        Self::Ended(ending)
    }
}

impl From<Refusal> for Uncommitted {
    fn from(refusal: Refusal) -> Self {
        Self::Ended(refusal.into())
    }
}

impl From<CommitError> for Uncommitted {
    fn from(error: CommitError) -> Self {
        Self::Failed(error)
    }
}

pub(super) fn refusal(error: &CommitError) -> Refusal {
    match error {
        CommitError::Conflict { path } => Refusal::new(
            Code::Conflict,
            format!(
                "{path} changed while the call ran, so no file was changed. Look at it again, then retry."
            ),
        ),
        CommitError::Quota { .. } => Refusal::new(
            Code::OverLimit,
            "The undo journal is full, so no file was changed. Tell the user.",
        )
        .detail(error),
        CommitError::Mixed { reviewed, plain } => Refusal::new(
            Code::Blocked,
            format!(
                "Changes to {reviewed} wait for a person's review, and changes to {plain} do not, so one call cannot make both. No file was changed. Make them in separate calls."
            ),
        ),
        CommitError::TooMuchUnmerged { .. } => Refusal::new(
            Code::OverLimit,
            "Too many of this run's changes wait for a person's review, so no file was changed. Tell the user.",
        )
        .detail(error),
        _ => Refusal::unavailable("its file changes could not be made, and so none were", error),
    }
}

/// Runs work that may block on another thread, unless it is quick and keeps no other call waiting.
async fn off_thread<T: Send + 'static>(
    quick: bool,
    work: impl FnOnce() -> Result<T, Uncommitted> + Send + 'static,
) -> Result<T, Uncommitted> {
    if quick {
        return work();
    }
    let joined = tokio::task::spawn_blocking(work).await;
    joined.unwrap_or_else(|error| Err(Refusal::unavailable("of a fault in belay", error).into()))
}

/// Takes a call from the plugin's return to its last effect. A dry run gives its diff instead.
pub(super) async fn conclude(
    flight: &Arc<Flight>,
    mut stage: Stage,
    result: Result<Value, Ending>,
) -> Result<(Value, Option<Diff>), Uncommitted> {
    let is_clean = stage.is_clean();
    let value = match result {
        Ok(value) => value,
        Err(Ending::Refused { refusal, .. })
            if matches!(refusal.code, Code::ToolError | Code::Trapped) =>
        {
            // The plugin may have failed only because it saw half of another call's commit.
            if !is_clean {
                off_thread(false, move || Ok(stage.validate()?)).await?;
            }
            return Err(refusal.into());
        }
        Err(ending) => return Err(ending.into()),
    };
    if flight.has_unknown_outcome() {
        return Err(
            Refusal::new(Code::OutcomeUnknown, "The tool went on as if all were well.").into()
        );
    }
    let alone = flight.core().calls.count() == 1;
    let changes = match is_clean {
        true => Changes::default(),
        false => off_thread(alone, move || Ok(stage.finish()?)).await?,
    };
    flight.on_tape(|tape, mounts| tape.changes(mounts, &changes));
    if flight.job.is_dry_run() {
        return Ok((value, Some(off_thread(false, move || Ok(changes.diff()?)).await?)));
    }
    if changes.is_empty() {
        if flight.seen.lock().sent.is_empty() {
            flight.decide_without_effect()?;
        }
        return Ok((value, None));
    }
    Box::pin(land(flight, changes, alone)).await?;
    Ok((value, None))
}

async fn land(flight: &Arc<Flight>, changes: Changes, alone: bool) -> Result<(), Uncommitted> {
    let quick =
        alone && changes.bytes_written() <= QUICK_BYTES && changes.files_changed() <= QUICK_FILES;
    let (_turn, lock) = take_lock(flight).await?;
    let flight = flight.clone();
    off_thread(quick, move || flight.commit(lock, &changes)).await
}

/// Waits for the lock that all processes share. This process's calls queue for it in turn.
async fn take_lock(
    flight: &Flight,
) -> Result<(tokio::sync::MutexGuard<'_, ()>, CommitLock), Uncommitted> {
    let core = flight.core();
    let locking = async {
        let turn = core.commit_turn.lock().await;
        loop {
            match core.journal.try_lock().map_err(CommitError::from)? {
                Some(lock) => return Ok((turn, lock)),
                None => tokio::time::sleep(LOCK_POLL).await,
            }
        }
    };
    let left = flight.time_limit().saturating_sub(flight.started.elapsed());
    tokio::select! {
        biased;
        locked = locking => locked,
        _ = tokio::time::timeout(left, flight.cancel.cancelled()) => {
            Err(flight.cut_off().unwrap_or_else(Refusal::cancelled).into())
        }
    }
}

impl Flight {
    fn commit(&self, mut lock: CommitLock, changes: &Changes) -> Result<(), Uncommitted> {
        let checked = lock.check(changes)?;
        let unmerged = checked.is_unmerged();
        let renamed = std::mem::take(&mut self.seen.lock().renamed);
        // An approved move must carry no file that came into its folder afterwards.
        let take_digest = || {
            let own = hex::encode(changes.digest()?);
            Ok::<_, CommitError>(match renamed.is_empty() {
                true => own,
                false => belay_ledger::digest(renamed.iter().chain([&own])),
            })
        };
        let digest = self.approval.as_ref().map(|_| take_digest()).transpose()?;
        let paths = changes.paths().map(|path| &path.guest).chain(&renamed);
        let paths: Vec<&str> = paths.map(String::as_str).collect();
        let counted = self.job.terms.counts(FILES).then(|| changes.files()).into_iter().flatten();
        let need = Amounts::of(Quantity::BytesWritten, changes.bytes_written())
            .with(Quantity::FilesChanged, changes.files_changed().max(1))
            .with(Quantity::FilesDeleted, changes.deleted())
            .with(Quantity::FilesOverwritten, changes.overwritten());
        let marks = counted
            .map(|path| Mark { of: FILES.into(), value: path.host.display().to_string() })
            .collect();
        let listed =
            changes.paths().take(LIST_LIMIT).map(|path| path.host.display().to_string()).collect();
        let proposal = Proposal {
            observed: Class::Write.into(),
            effect: Effect::Paths(&paths),
            record: belay_ledger::Effect::Files {
                count: changes.paths().count() as u64,
                paths: listed,
                unmerged,
            },
            digest,
            wish: Wish { need, marks, ..Wish::default() },
            also: None,
        };
        let mut at = 0;
        let permit = self.transact(|book| {
            at = book.now().as_microsecond();
            // A person who approved this very diff has seen what it destroys.
            if self.approval.as_ref().is_none_or(|approval| approval.held.effect != proposal.digest)
                && let Some(monitor) = self.job.monitor(&self.subject)
            {
                monitor.before_commit(book, &need)?;
            }
            self.permit(book, proposal)
        });
        let permit = match permit {
            Ok(permit) => permit,
            Err(ending) => {
                drop(lock);
                let shown = || Ok((Shown::Files { diff: changes.diff()? }, take_digest()?));
                return Err(ending.showing(|| shown().map_err(|error| refusal(&error))).into());
            }
        };
        permit.seal(self)?;
        let subject = &self.subject;
        let (agent, run, call) =
            (subject.agent.to_string(), subject.run.to_string(), subject.call.to_string());
        lock.commit(
            checked,
            &Origin { deployment: self.core().name.clone(), agent, run, call, at },
        )?;
        let mut seen = self.seen.lock();
        seen.used += &need;
        seen.unmerged = unmerged;
        drop(seen);
        self.core().keeper.committed();
        Ok(())
    }
}
