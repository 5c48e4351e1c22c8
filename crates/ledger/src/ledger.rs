//! Running transactions on a ledger.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::{Handle, RuntimeFlavor};

use crate::error::{LedgerError, Result};
use crate::queue::Queue;
use crate::store::{Address, Sqlite, Store};
use crate::view::View;
use crate::{Book, Clock, Lanes};

/// A transaction gives up when another process has held the lock for this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(5);

/// Another process's transaction takes microseconds, so try at once for this long before sleeping.
pub(crate) const SPIN: Duration = Duration::from_micros(200);
pub(crate) const NAP: Duration = Duration::from_millis(1);

/// How often a transaction that waits for a fleet's connection asks whether it is still wanted.
const RECONSIDER_EVERY: Duration = Duration::from_millis(50);

/// The state is stored after this many records, which bounds what a starting process must fold.
const SNAPSHOT_EVERY: u64 = 1024;

/// In a fleet that holds up every node for a moment, so it is done less often.
pub(crate) const FLEET_SNAPSHOT_EVERY: u64 = 4096;

/// A process that has just started stores it sooner: such processes come one to a call.
const SNAPSHOT_AT_START: u64 = 32;

/// After this many records, the upkeep folds the write-ahead log.
const FOLD_EVERY: u64 = 1000;

/// What a ledger is kept on.
pub(crate) enum Home {
    /// SQLite takes no locks on its write-ahead log, so a descriptor of our own is safe.
    Machine {
        log: File,
        clock: Arc<dyn Clock>,
    },
    Fleet {
        address: Box<Address>,
        node: String,
    },
}

struct Session {
    store: Box<dyn Store>,
    /// Absent after a failed transaction, whose changes it may hold.
    view: Option<Box<View>>,
    snapshot_after: u64,
}

/// One deployment's ledger, shared by all its threads and processes, and in a fleet its machines.
pub struct Ledger {
    folder: PathBuf,
    home: Home,
    session: Mutex<Session>,
    pub(crate) queue: Queue,
    unsynced: AtomicBool,
    /// By how many microseconds a fleet's time was last seen to be ahead of this machine's.
    skew: AtomicI64,
    /// The records appended since the last upkeep that folded the log.
    unfolded: AtomicU64,
}

pub(crate) fn patiently<T>(
    give_up: impl Fn(Duration) -> bool,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(LedgerError::Busy) if start.elapsed() < SPIN => std::thread::yield_now(),
            Err(LedgerError::Busy) if !give_up(start.elapsed()) => std::thread::sleep(NAP),
            outcome => return outcome,
        }
    }
}

impl Ledger {
    pub(crate) fn new(folder: &Path, home: Home, store: Box<dyn Store>) -> Self {
        let snapshot_after = if matches!(home, Home::Fleet { .. }) {
            FLEET_SNAPSHOT_EVERY
        } else {
            SNAPSHOT_AT_START
        };
        Self {
            folder: folder.to_owned(),
            home,
            session: Mutex::new(Session { store, view: None, snapshot_after }),
            queue: Queue::default(),
            unsynced: AtomicBool::new(false),
            skew: AtomicI64::new(0),
            unfolded: AtomicU64::new(0),
        }
    }

    /// The folder that this machine keeps for the deployment.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The database and this process's node, if the ledger is a fleet's.
    pub fn fleet(&self) -> Option<(&Address, &str)> {
        match &self.home {
            Home::Fleet { address, node } => Some((address, node)),
            Home::Machine { .. } => None,
        }
    }

    /// The ledger's time, with no transaction. In a fleet it is reckoned from the last one.
    pub fn now(&self) -> Timestamp {
        let now = match &self.home {
            Home::Machine { clock, .. } => return clock.now(),
            Home::Fleet { .. } => Timestamp::now(),
        };
        now.checked_add(SignedDuration::from_micros(self.skew.load(Ordering::Relaxed)))
            .unwrap_or(now)
    }

    /// A fleet's connection can be taken for seconds, by a thread that waits on a lost database.
    fn session(&self, give_up: impl Fn(Duration) -> bool) -> Result<MutexGuard<'_, Session>> {
        if self.fleet().is_none() {
            return Ok(self.session.lock());
        }
        let start = Instant::now();
        loop {
            match self.session.try_lock_for(RECONSIDER_EVERY) {
                Some(session) => return Ok(session),
                None if give_up(start.elapsed()) => return Err(LedgerError::Busy),
                None => {}
            }
        }
    }

    /// Runs `work` on the tables alone, for when the state that they add up to is in doubt.
    pub(crate) fn inspect<T>(&self, work: impl FnOnce(&dyn Store) -> Result<T>) -> Result<T> {
        let mut session = self.session.lock();
        session.view = None;
        let outcome = session.store.begin(None, None).and_then(|_| work(&*session.store));
        session.store.abandon();
        outcome
    }

    /// One attempt at a transaction in the lanes that `lanes` gives; with none it only reads.
    pub(crate) fn transact<T>(
        &self,
        lanes: impl FnOnce() -> Option<Lanes>,
        give_up: impl Fn(Duration) -> bool,
        work: impl FnOnce(&mut Book<'_>) -> Result<T>,
    ) -> Result<T> {
        let mut session = self.session(give_up)?;
        let Session { store, view: known, snapshot_after } = &mut *session;
        let (store, node) = (&**store, self.fleet().map(|(_, node)| node));
        let is_due = |view: &View| view.head.records - view.snapshot_records >= *snapshot_after;
        // A snapshot must hold every record up to its last, so in a fleet it needs every lane.
        let lanes = lanes().map(|lanes| {
            if node.is_none() || known.as_deref().is_some_and(is_due) {
                Lanes::default()
            } else {
                lanes
            }
        });
        let outcome = store
            .begin(lanes.as_ref(), known.as_ref().map(|view| &view.position))
            .and_then(|begun| {
                if let Some(now) = begun.now {
                    self.skew.store(
                        now.as_microsecond() - Timestamp::now().as_microsecond(),
                        Ordering::Relaxed,
                    );
                }
                let mut view = known
                    .take()
                    .filter(|_| !begun.moved)
                    .map_or_else(|| View::load(store).map(Box::new), Ok)?;
                let next = view.catch_up(store)?;
                let now = match &self.home {
                    Home::Machine { clock, .. } => clock.now(),
                    Home::Fleet { .. } => begun.now.unwrap_or_default(),
                };
                let (now, began) = (now.max(view.head.at), Instant::now());
                let mut book = Book { store, now, began, view: &mut view, next, node };
                let value = work(&mut book)?;
                let appended = book.next - next;
                if lanes.as_ref().is_some_and(|lanes| lanes.names().is_none()) && is_due(&view) {
                    view.snapshot(store)?;
                }
                store.commit()?;
                if appended > 0 && node.is_none() {
                    self.unfolded.fetch_add(appended, Ordering::Relaxed);
                    self.unsynced.store(true, Ordering::Release);
                }
                *known = Some(view);
                Ok(value)
            });
        if outcome.is_ok() && lanes.is_some() {
            *snapshot_after = SNAPSHOT_EVERY.max(*snapshot_after);
        }
        outcome.inspect_err(|_| store.abandon())
    }

    fn transact_patiently<T>(
        &self,
        lanes: Option<&Lanes>,
        give_up: impl Fn(Duration) -> bool,
        work: impl FnOnce(&mut Book<'_>) -> Result<T>,
    ) -> Result<T> {
        let (mut work, begun) = (Some(work), std::cell::Cell::new(false));
        let attempt = || {
            self.transact(
                || lanes.cloned(),
                &give_up,
                |book| {
                    begun.set(true);
                    work.take().ok_or(LedgerError::Busy)?(book)
                },
            )
        };
        let attempts =
            || patiently(|waited| begun.get() || waited > PATIENCE || give_up(waited), attempt);
        // A round trip has no bound that other calls' deadlines, or a kill, could afford to wait for.
        let is_shared = |runtime: Handle| runtime.runtime_flavor() == RuntimeFlavor::MultiThread;
        match self.fleet().is_some() && Handle::try_current().is_ok_and(is_shared) {
            true => tokio::task::block_in_place(attempts),
            false => attempts(),
        }
    }

    /// Looks at the ledger. Writers do not block this.
    pub fn read<T>(&self, work: impl FnOnce(&mut Book<'_>) -> Result<T>) -> Result<T> {
        self.transact_patiently(None, |_| false, work)
    }

    /// Runs a transaction in every lane, blocking the thread while another process holds the lock.
    pub fn write<T>(&self, work: impl FnOnce(&mut Book<'_>) -> Result<T>) -> Result<T> {
        self.write_unless(|_| false, work)
    }

    /// As [`Self::write`], but it stops waiting once `give_up` says so of the time waited.
    pub fn write_unless<T>(
        &self,
        give_up: impl Fn(Duration) -> bool,
        work: impl FnOnce(&mut Book<'_>) -> Result<T>,
    ) -> Result<T> {
        self.write_in(&Lanes::default(), give_up, work)
    }

    /// As [`Self::write_unless`], in some lanes only.
    pub fn write_in<T>(
        &self,
        lanes: &Lanes,
        give_up: impl Fn(Duration) -> bool,
        work: impl FnOnce(&mut Book<'_>) -> Result<T>,
    ) -> Result<T> {
        self.transact_patiently(Some(lanes), give_up, work)
    }

    /// Makes every committed transaction survive a power cut. Call it before an effect or a spend.
    /// A fleet's commits already do.
    pub fn sync(&self) -> Result<()> {
        if let Home::Machine { log, .. } = &self.home {
            self.unsynced.store(false, Ordering::Release);
            log.sync_data().inspect_err(|_| self.unsynced.store(true, Ordering::Release))?;
        }
        Ok(())
    }

    /// Syncs what this process has appended, for a background thread to call often. Under load it
    /// also does most of the work of SQLite's checkpoints, which would otherwise stall a call.
    pub fn upkeep(&self) -> Result<()> {
        if self.unsynced.load(Ordering::Acquire) {
            self.sync()?;
        }
        if self.unfolded.load(Ordering::Relaxed) >= FOLD_EVERY {
            self.unfolded.store(0, Ordering::Relaxed);
            Sqlite::open(&self.folder.join(crate::open::FILE))?.fold_log()?;
        }
        Ok(())
    }
}
