//! The undo journal: one for a state folder, shared by all its deployments and processes.

mod apply;
mod commit;
mod control;
mod following;
mod gc;
mod machine;
mod other_names;
mod planner;
mod recover;
mod repair;
mod rollback;
mod select;
mod store;
mod strays;
mod undo;
mod unmerged;
mod versions;

use std::{
    fmt,
    fs::DirBuilder,
    os::unix::fs::DirBuilderExt,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use self::{
    apply::Unsynced,
    control::{Control, ControlFile},
    store::Store,
};
pub use self::{
    commit::Checked,
    gc::Collected,
    machine::{Boot, Machine},
    recover::{Recovered, Recovery},
    rollback::{Outcome, PathOutcome, Plan, Report, SavedCopy},
    select::{CommitInfo, Selection},
    unmerged::{Grant, Merge, Obstacle, RunName, Unmerged},
};
pub(crate) use self::{
    unmerged::{Beneath, Listed, Opened},
    versions::Versions,
};
use crate::{
    CommitError, JournalError,
    error::At,
    host::Time,
    step::MountPoint,
    tree::{Scope, Tree},
};

/// The version of the control file, the tables and the steps in them.
const FORMAT: u64 = 1;
/// How long a reader or a flush waits for a commit in progress.
const PATIENCE: Duration = Duration::from_secs(2);

type Result<T> = std::result::Result<T, JournalError>;

#[derive(Clone, Copy, Debug)]
pub struct JournalOptions {
    /// The most bytes that commits may take. A rollback is never refused for it.
    pub quota: u64,
}

impl Default for JournalOptions {
    fn default() -> Self {
        Self { quota: 10 << 30 }
    }
}

/// Later commits have higher ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CommitId(pub i64);

impl CommitId {
    fn number(self) -> u64 {
        self.0.cast_unsigned()
    }
}

impl fmt::Display for CommitId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// Who made a commit, and when.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub deployment: String,
    pub agent: String,
    pub run: String,
    pub call: String,
    /// Unix microseconds.
    pub at: i64,
}

/// A moment between commits, or `None` for one during a commit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Epoch(Option<u64>);

impl Epoch {
    /// Whether no commit can have touched a file between the two.
    fn lasts_until(self, later: Self) -> bool {
        self.0.is_some() && self == later
    }
}

struct Shared {
    options: JournalOptions,
    machine: Box<dyn Machine>,
    boot: u64,
    booted: Time,
    control: ControlFile,
    store: Store,
    /// The file lock does not keep this process's own threads apart.
    locked: AtomicBool,
    recovered: Mutex<Vec<Recovered>>,
}

#[derive(Clone)]
pub struct Journal(Arc<Shared>);

impl fmt::Debug for Journal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Journal").field(&self.0.store.folder).finish()
    }
}

/// The right to change files, across all processes. It is let go when dropped.
pub struct CommitLock {
    journal: Journal,
    control: Control,
}

impl Drop for CommitLock {
    fn drop(&mut self) {
        self.journal.0.control.unlock();
        self.journal.0.locked.store(false, Ordering::Release);
    }
}

impl Journal {
    /// `folder` is the journal's alone, and is made if it is missing. The database is opened when needed.
    pub fn open(folder: &Path, options: JournalOptions) -> Result<Self> {
        Self::open_on(folder, options, Box::new(machine::ThisMachine))
    }

    pub fn open_on(
        folder: &Path,
        options: JournalOptions,
        machine: Box<dyn Machine>,
    ) -> Result<Self> {
        let folder = &std::path::absolute(folder).at(folder)?;
        DirBuilder::new().recursive(true).mode(0o700).create(folder).at(folder)?;
        let control = ControlFile::open(folder)?;
        control.read()?;
        let boot = machine.boot().at("the machine's boot id")?;
        let hash =
            Sha256::digest(boot.id).iter().fold(0, |hash, &byte| hash << 8 | u64::from(byte));
        Ok(Self(Arc::new(Shared {
            options,
            machine,
            boot: hash | 1,
            booted: boot.at.into(),
            control,
            store: Store::new(folder),
            locked: AtomicBool::new(false),
            recovered: Mutex::default(),
        })))
    }

    pub(crate) fn folder(&self) -> Arc<Path> {
        Arc::clone(&self.0.store.folder)
    }

    /// The bytes that count against the quota.
    pub fn size(&self) -> Result<u64> {
        Ok(self.settled()?.used)
    }

    /// Never waits. It first recovers from any crash.
    pub fn try_lock(&self) -> Result<Option<CommitLock>> {
        if self.0.locked.swap(true, Ordering::Acquire) {
            return Ok(None);
        }
        let mut lock = CommitLock { journal: self.clone(), control: Control::default() };
        if !self.0.control.try_lock()? {
            return Ok(None);
        }
        lock.control = self.0.control.read()?;
        lock.recover()?;
        Ok(Some(lock))
    }

    fn needs_recovery(&self, control: &Control) -> bool {
        control.applying != 0 || self.epoch_of(control).0.is_none()
    }

    /// The control file, after recovering unless the lock has a live holder.
    fn settled(&self) -> Result<Control> {
        let control = self.0.control.read()?;
        if self.needs_recovery(&control)
            && let Some(lock) = self.try_lock()?
        {
            return Ok(lock.control);
        }
        Ok(control)
    }

    /// Undoes a dead process's commit, or repairs what a power cut lost. It returns what this
    /// `Journal` has recovered since it was last called, here or elsewhere.
    pub fn recover(&self) -> Result<Vec<Recovered>> {
        self.settled()?;
        Ok(std::mem::take(&mut self.0.recovered.lock()))
    }

    /// Syncs the files of finished commits, which until then rely on the journal to outlast a power
    /// cut. Call it soon after commits, and at exit. Commits go on meanwhile.
    pub fn flush(&self) -> Result<()> {
        let control = self.settled()?;
        if control.flushed >= control.last || control.boot != self.0.boot {
            return Ok(());
        }
        self.sync_files(control.flushed, control.last)?;
        for () in patiently() {
            if let Some(mut lock) = self.try_lock()? {
                lock.control.flushed = lock.control.flushed.max(control.last);
                return lock.save_durably();
            }
        }
        Ok(())
    }

    fn sync_files(&self, after: u64, up_to: u64) -> Result<()> {
        let mut unsynced = Unsynced::default();
        for row in self.0.store.rows(after, up_to, |_| true)? {
            match self.0.store.record(row.id) {
                // It has just been collected, and so flushed.
                Err(JournalError::Damaged(_)) => {}
                record => unsynced.add(&record?.steps),
            }
        }
        unsynced.sync()
    }

    fn epoch_of(&self, control: &Control) -> Epoch {
        Epoch(
            (control.boot == self.0.boot && control.counter.is_multiple_of(2))
                .then_some(control.counter),
        )
    }

    fn epoch(&self) -> Result<Epoch> {
        Ok(self.epoch_of(&self.0.control.read()?))
    }

    /// Call before first asking the host anything. It also says whether any run has unmerged work.
    pub(crate) fn begin_reading(&self) -> Result<(Epoch, bool)> {
        let mut control = self.0.control.read()?;
        if self.epoch_of(&control).0.is_none() {
            control = self.settled()?;
        }
        Ok((self.epoch_of(&control), control.unmerged > 0))
    }

    pub(crate) fn is_still(&self, epoch: Epoch) -> bool {
        self.epoch().is_ok_and(|now| epoch.lasts_until(now))
    }

    /// Finds a moment between commits at which everything that `tree` has seen since `epoch` held.
    pub(crate) fn confirm_reads(
        &self,
        tree: &Tree,
        mounts: &[MountPoint],
        epoch: Epoch,
    ) -> std::result::Result<Epoch, CommitError> {
        let validate = || {
            tree.validate(Scope::Everything)
                .map_err(|(path, error)| CommitError::at(mounts, &path, error))
        };
        let now = self.epoch()?;
        if epoch.lasts_until(now) && tree.torn().is_none() {
            return Ok(now);
        }
        for () in patiently() {
            let now = self.epoch()?;
            if now.0.is_some() {
                validate()?;
                if self.is_still(now) {
                    return Ok(now);
                }
            }
            // Commits come too fast, or one is under way: perhaps a dead process's.
            if let Some(lock) = self.try_lock()? {
                return validate().map(|()| lock.epoch());
            }
        }
        Err(CommitError::at(mounts, mounts.first().map_or("/", |mount| &mount.host), None))
    }
}

/// Yields at once, then after ever longer pauses, until patience runs out.
fn patiently() -> impl Iterator<Item = ()> {
    let start = Instant::now();
    let again = std::iter::from_fn(move || {
        std::thread::sleep(
            (start.elapsed() / 8).clamp(Duration::from_micros(20), Duration::from_millis(5)),
        );
        (start.elapsed() < PATIENCE).then_some(())
    });
    std::iter::once(()).chain(again)
}

impl CommitLock {
    fn epoch(&self) -> Epoch {
        self.journal.epoch_of(&self.control)
    }

    fn save(&self) -> Result<()> {
        let shared = &self.journal.0;
        shared.machine.before_write().at(&*shared.store.folder)?;
        shared.control.write(&self.control)
    }

    fn save_durably(&self) -> Result<()> {
        self.save()?;
        self.journal.0.control.sync()
    }

    fn flush(&mut self) -> Result<()> {
        if self.control.flushed < self.control.last {
            self.journal.sync_files(self.control.flushed, self.control.last)?;
            self.control.flushed = self.control.last;
            self.save_durably()?;
        }
        Ok(())
    }
}
