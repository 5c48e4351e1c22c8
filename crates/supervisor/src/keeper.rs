//! The upkeep that a live process does beside its calls. There is no daemon, so each does it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{JoinHandle, Scope};
use std::time::{Duration, Instant};

use belay_ledger::{Book, OpenCall, StopScope};
use parking_lot::{Condvar, Mutex};

use crate::monitor::Monitor;
use crate::stop::{Target, reach, record_missed, unrecorded};
use crate::supervisor::Core;
use crate::{Error, OPERATOR, Result};

/// A record that needs no sync of its own reaches the disk within twice this.
const SYNC_EVERY: Duration = Duration::from_millis(50);
const CHORES_EVERY: Duration = Duration::from_secs(1);
const CHECKPOINT_EVERY: Duration = Duration::from_secs(60);

/// A kill that has not recorded its stop after this long never will.
const KILL_TIME: Duration = Duration::from_secs(3);

#[derive(Default)]
struct Wanted {
    closing: bool,
    /// Stops whose flags are set, and whose calls in flight are still to be reached.
    stops: Vec<StopScope>,
    /// Another node of the fleet has left this one an order.
    orders: bool,
}

/// What calls leave for the upkeep to do.
#[derive(Default)]
pub(crate) struct Keeper {
    wanted: Mutex<Wanted>,
    wake: Condvar,
    committed: AtomicBool,
    /// The runs that made calls here since the monitor last looked at trends, with their agents.
    active: Mutex<BTreeMap<Arc<str>, Arc<str>>>,
}

impl Keeper {
    pub fn committed(&self) {
        self.committed.store(true, Ordering::Release);
    }

    pub fn saw(&self, agent: &Arc<str>, run: &Arc<str>) {
        let mut active = self.active.lock();
        if !active.contains_key(run) {
            active.insert(run.clone(), agent.clone());
        }
    }

    pub fn reach(&self, scope: StopScope) {
        self.wanted.lock().stops.push(scope);
        self.wake.notify_all();
    }

    pub fn has_orders(&self) {
        self.wanted.lock().orders = true;
        self.wake.notify_all();
    }

    /// Sleeps, and says whether the process goes on. `early` ends the sleep sooner.
    fn rest(&self, time: Duration, early: impl Fn(&Wanted) -> bool) -> bool {
        let mut wanted = self.wanted.lock();
        self.wake.wait_while_for(&mut wanted, |wanted| !wanted.closing && !early(wanted), time);
        !wanted.closing
    }
}

impl Core {
    /// Finishes what dead processes left, and ends the approvals whose time has passed.
    pub fn clear_up(&self) -> Result<()> {
        self.state.recover(&self.journal)?.iter().for_each(|line| self.notice(line));
        let abandoned = |book: &Book<'_>| {
            let mut is_dead = self.state.death_test(book)?;
            // One of our own calls is abandoned when its last record could not be written.
            Ok::<_, belay_ledger::LedgerError>(move |call: &OpenCall| {
                match call.process == self.presence.name {
                    true => !self.calls.has(&call.subject.call),
                    false => is_dead(&call.process),
                }
            })
        };
        let is_untidy = |book: &mut Book<'_>| {
            let expired = book.open_approvals()?.len() < book.root().open_approvals.len();
            Ok(expired || book.root().open_calls.values().any(abandoned(book)?))
        };
        if self.ledger.read(is_untidy)? {
            self.ledger.write(|book| {
                book.settle_abandoned(abandoned(book)?).and_then(|_| book.expire_approvals())
            })?;
        }
        Ok(())
    }

    fn reach_stops(&self) -> Result<()> {
        let stops = std::mem::take(&mut self.keeper.wanted.lock().stops);
        for scope in stops {
            let live = &self.presence.live;
            reach(live, &live.list(&scope).map_err(Error::io("list", self.state.root()))?, &scope);
            self.state.flags.sync().map_err(Error::io("sync", self.state.root()))?;
        }
        Ok(())
    }

    /// Cuts off the calls of a stop that nobody told this process of: its kill died half-way, or
    /// the flag was made by hand. The operator's calls may be compensating under that stop.
    fn heed_flags(&self) {
        let flags = &self.state.flags;
        if self.calls.count() > 0 && !flags.current().is_empty() {
            self.calls.cancel_if(|call| {
                &*call.agent != OPERATOR && flags.stops(&Target::of(&self.name, call))
            });
        }
    }

    fn record_missed_stops(&self) -> Result<()> {
        let flags = &self.state.flags;
        let set_by = self.state.clock.now().checked_sub(KILL_TIME).unwrap_or_default();
        if !flags.current().is_empty()
            && !self.ledger.read(|book| unrecorded(book, flags, set_by))?.is_empty()
        {
            self.ledger.write(|book| record_missed(book, flags, set_by))?;
        }
        Ok(())
    }

    fn watch_trends(&self) -> Result<()> {
        let active = std::mem::take(&mut *self.keeper.active.lock());
        let loaded = self.last_valid();
        for (run, agent) in &active {
            let monitor = Monitor { core: self, loaded: &loaded, agent, run: Some(run) };
            self.ledger.write_in(
                &belay_ledger::Lanes::of_agent(agent, false),
                |_| false,
                |book| monitor.trends(book),
            )?;
        }
        Ok(())
    }

    fn flush_commits(&self) -> Result<()> {
        match self.keeper.committed.swap(false, Ordering::AcqRel) {
            true => self.journal.flush().map_err(Error::journal),
            false => Ok(()),
        }
    }

    /// Signs the trail, and appends the checkpoint to the outside file if the config names a folder.
    pub fn checkpoint(&self, signed_to: &mut u64) -> Result<()> {
        let records = self.ledger.read(|book| Ok(book.records()))?;
        if records == *signed_to {
            return Ok(());
        }
        let checkpoint = self.ledger.checkpoint()?;
        if let Some(folder) =
            self.last_valid().config().and_then(|config| config.checkpoints.as_ref())
        {
            let append = || {
                std::fs::create_dir_all(folder)?;
                let mut file = std::fs::File::options()
                    .append(true)
                    .create(true)
                    .open(folder.join(format!("{}.jsonl", self.name)))?;
                file.write_all(format!("{}\n", serde_json::to_string(&checkpoint)?).as_bytes())
            };
            append().map_err(Error::io("copy a checkpoint to", folder))?;
        }
        *signed_to = records;
        Ok(())
    }

    /// `signed_to` is how many records there were when the process started, so an idle one signs nothing.
    fn do_chores<'a>(&'a self, threads: &'a Scope<'a, '_>, mut signed_to: u64) {
        let (mut last_checkpoint, mut complaints) = (Instant::now(), BTreeSet::new());
        let mut going_on = true;
        while going_on {
            going_on =
                self.keeper.rest(CHORES_EVERY, |wanted| wanted.orders || !wanted.stops.is_empty());
            let mut done = vec![self.watch_trends(), self.reach_stops(), self.flush_commits()];
            done.push(self.record_missed_stops());
            done.extend([self.write_samples(), self.record_lapses(), self.seed_tests()]);
            // A drill takes long enough to hold up the stops, so it gets a thread of its own.
            done.push(self.takes_drill().map(|takes| {
                takes.then(|| threads.spawn(|| self.repeat_drill()));
            }));
            if going_on && std::mem::take(&mut self.keeper.wanted.lock().orders) {
                done.push(self.follow_orders());
            }
            if going_on {
                done.extend([self.loaded().map(drop), self.clear_up()]);
            }
            if !going_on || last_checkpoint.elapsed() >= CHECKPOINT_EVERY {
                last_checkpoint = Instant::now();
                done.push(self.checkpoint(&mut signed_to));
            }
            // A fault that lasts is told once, not every second.
            let faults: BTreeSet<_> =
                done.into_iter().filter_map(|done| Some(done.err()?.to_string())).collect();
            faults.difference(&complaints).for_each(|fault| self.notice(fault));
            complaints = faults;
        }
    }

    fn sync_records(&self) {
        while self.keeper.rest(SYNC_EVERY, |_| false) {
            self.heed_flags();
            self.enforce_lease();
            // A failure leaves the ledger unsynced, and refuses the next effect.
            let _ = self.ledger.upkeep();
        }
    }

    fn serve_webhooks(&self) {
        let mut told = Vec::new();
        while self.keeper.rest(CHORES_EVERY / 4, |_| false) {
            told = self.deliver(None, &told);
        }
    }

    /// Gives the faults, and tells those that were not `told` the time before.
    fn deliver(&self, within: Option<Duration>, told: &[String]) -> Vec<String> {
        let loaded = self.last_valid();
        let faults = loaded.config().map(|it| crate::webhooks::deliver(&self.ledger, it, within));
        let faults = faults.unwrap_or_default();
        faults.iter().filter(|fault| !told.contains(fault)).for_each(|fault| self.notice(fault));
        faults
    }
}

type Duty = Box<dyn FnOnce(&Core) + Send>;

/// The upkeep's threads. Dropping this does the last round and waits for it.
pub(crate) struct Threads {
    core: Arc<Core>,
    handles: Vec<JoinHandle<()>>,
}

impl Threads {
    pub fn start(core: &Arc<Core>) -> std::io::Result<Self> {
        let mut threads = Self { core: core.clone(), handles: Vec::new() };
        let signed_to =
            core.ledger.read(|book| Ok(book.records())).map_err(std::io::Error::other)?;
        let work: [(&str, Duty); 3] = [
            ("belay-sync", Box::new(Core::sync_records)),
            (
                "belay-chores",
                Box::new(move |core| std::thread::scope(|it| core.do_chores(it, signed_to))),
            ),
            ("belay-webhooks", Box::new(Core::serve_webhooks)),
        ];
        let keep_lease: Duty =
            Box::new(|core| core.keep_lease(|time| core.keeper.rest(time, |_| false)));
        for (name, work) in
            work.into_iter().chain(core.ledger.fleet().map(|_| ("belay-lease", keep_lease)))
        {
            let core = core.clone();
            threads
                .handles
                .push(std::thread::Builder::new().name(name.into()).spawn(move || work(&core))?);
        }
        Ok(threads)
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.core.keeper.wanted.lock().closing = true;
        self.core.keeper.wake.notify_all();
        for handle in self.handles.drain(..) {
            let _ = handle.join();
        }
        self.core.deliver(Some(crate::webhooks::AT_EXIT), &[]);
        let _ = self.core.ledger.upkeep();
        self.core.notices.drain();
    }
}
