//! Taking back what calls did to files, and listing what they sent.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use belay_files::{
    CommitLock, Diff, Journal, Origin, Outcome, Plan, Report, SavedCopy, Selection, Unmerged,
};
use belay_ledger::{Book, Entry, Event, Filter, LedgerError, Subject};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::compensate::{self, Amends, SentCall};
use crate::fleet::{Job, ask_node, nodes_of};
use crate::{Deployment, Error, Found, OPERATOR, Result, State};

/// How long an operator's command waits for the commit lock. Only a frozen process holds it so long.
const LOCK_PATIENCE: Duration = Duration::from_secs(30);

/// The folder, in a deployment's own, of the copies that rollbacks have offered.
pub(crate) const OFFERED: &str = "offered";

/// Whose work to take back.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    Runs(Vec<String>),
    /// A call, or an earlier rollback.
    Call(String),
    Agent(String),
}

impl std::fmt::Display for Work {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Runs(runs) => write!(formatter, "run {}", runs.join(", ")),
            Self::Call(call) => write!(formatter, "call {call}"),
            Self::Agent(agent) => write!(formatter, "agent {agent}"),
        }
    }
}

/// What a rollback covers.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Undoing {
    pub work: Work,
    pub since: Option<Timestamp>,
    /// Absolute, or relative to their mount. With any, requests are left out.
    #[serde(default)]
    pub paths: Vec<PathBuf>,
}

/// A rollback that has been worked out, and has changed nothing yet.
pub struct Planned {
    plan: Plan,
    setting: Setting,
    /// The nodes that hold part of the work, the latest first. `None` is this one.
    nodes: Vec<Option<String>>,
    elsewhere: RollbackReport,
}

struct Setting {
    state: State,
    deployment: Deployment,
    journal: Arc<Journal>,
    sent: Vec<SentCall>,
    unmerged: Vec<Unmerged>,
    undoing: Undoing,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PathOutcome {
    Restored,
    /// Nothing has this name any more.
    Removed,
    AlreadyRestored,
    /// Someone's later work is in the way, and was left alone.
    Conflict,
    Impossible,
}

impl PathOutcome {
    pub fn is_fine(self) -> bool {
        self.is_change() || self == Self::AlreadyRestored
    }

    pub fn is_change(self) -> bool {
        matches!(self, Self::Restored | Self::Removed)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PathReport {
    pub path: String,
    pub outcome: PathOutcome,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Where the earlier content of a file in conflict was written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub saved: Option<String>,
    /// The node of a fleet that it is on, unless that is this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}

/// What a rollback did, or would do, to every effect that it covers.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RollbackReport {
    /// Rolling this back in turn takes the rollback back. Absent if no file was changed.
    pub id: Option<String>,
    pub dry_run: bool,
    pub paths: Vec<PathReport>,
    /// The calls that sent requests, newest first.
    pub requests: Vec<SentCall>,
    /// The runs whose unmerged work it leaves as it is, since that has changed no file.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unmerged: Vec<Unmerged>,
    /// The ids of the parts that other nodes of a fleet carried out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub elsewhere: Vec<String>,
    /// The nodes that hold a part and are down. Each carries it out when it is back.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub waiting: Vec<String>,
}

impl RollbackReport {
    fn add(&mut self, node: &str, part: Option<Self>) {
        let Some(part) = part else { return self.waiting.push(node.to_owned()) };
        self.elsewhere.extend(part.id);
        self.paths.extend(
            part.paths.into_iter().map(|path| PathReport { node: Some(node.to_owned()), ..path }),
        );
    }

    fn with(mut self, others: Self) -> Self {
        self.paths.extend(others.paths);
        Self { elsewhere: others.elsewhere, waiting: others.waiting, ..self }
    }

    /// Whether nothing is left of the work.
    pub fn is_complete(&self) -> bool {
        let compensated = |call: &SentCall| matches!(call.amends, Amends::Compensated { .. });
        self.waiting.is_empty()
            && self.paths.iter().all(|path| path.outcome.is_fine())
            && self.requests.iter().all(compensated)
    }
}

pub(crate) fn lock(journal: &Arc<Journal>) -> Result<CommitLock> {
    let start = Instant::now();
    loop {
        match journal.try_lock().map_err(Error::journal)? {
            Some(lock) => return Ok(lock),
            None if start.elapsed() < LOCK_PATIENCE => std::thread::sleep(Duration::from_millis(1)),
            None => {
                return Err(Error::Journal(
                    "another process holds its lock; `belay kill` ends one that is frozen".into(),
                ));
            }
        }
    }
}

impl Undoing {
    pub fn of(work: Work) -> Self {
        Self { work, since: None, paths: Vec::new() }
    }

    pub(crate) fn selection(&self, deployment: &str) -> Selection {
        let (deployment, since) =
            (Some(deployment.to_owned()), self.since.map(Timestamp::as_microsecond));
        let all =
            Selection { deployment, since, paths: self.paths.clone(), ..Selection::default() };
        match self.work.clone() {
            Work::Runs(runs) => Selection { runs, ..all },
            Work::Call(call) => Selection { call: Some(call), ..all },
            Work::Agent(agent) => Selection { agent: Some(agent), ..all },
        }
    }

    /// Whether it covers the requests of a call in flight.
    fn covers(&self, subject: &Subject) -> bool {
        self.paths.is_empty()
            && match &self.work {
                Work::Runs(runs) => runs.iter().any(|run| **run == *subject.run),
                Work::Call(call) => **call == *subject.call,
                Work::Agent(agent) => **agent == *subject.agent,
            }
    }

    /// The records of this work that `keep` picks among the notable ones, newest first.
    pub(crate) fn records(
        &self,
        book: &mut Book<'_>,
        keep: impl Fn(&Event) -> bool,
    ) -> Result<Vec<Entry>, LedgerError> {
        let all = Filter { since: self.since, notable: true, ..Filter::default() };
        let (mut found, filters) = match &self.work {
            Work::Runs(runs) => (
                Vec::new(),
                runs.iter().map(|run| Filter { run: Some(run.clone()), ..all.clone() }).collect(),
            ),
            Work::Agent(agent) => (Vec::new(), vec![Filter { agent: Some(agent.clone()), ..all }]),
            Work::Call(id) if id.starts_with('u') => {
                (Vec::from_iter(book.introduction(id)?), Vec::new())
            }
            Work::Call(id) => (book.call(id)?, Vec::new()),
        };
        found.retain(|entry| keep(&entry.record.event));
        for filter in filters {
            found.extend(book.last(&filter, usize::MAX, &keep)?);
        }
        found.sort_by_key(|entry| std::cmp::Reverse(entry.seq));
        Ok(found)
    }

    fn sent(&self, deployment: &Deployment) -> Result<Vec<SentCall>> {
        if !self.paths.is_empty() {
            return Ok(Vec::new());
        }
        Ok(deployment.ledger.read(|book| {
            let found = self.records(
                book,
                |event| matches!(event, Event::Call(ended) if !ended.sent.is_empty()),
            )?;
            let ended = found.iter().filter_map(|entry| {
                if let Event::Call(ended) = &entry.record.event { Some(ended) } else { None }
            });
            let running = compensate::still_running(book, |call| self.covers(&call.subject));
            running
                .into_iter()
                .map(Ok)
                .chain(ended.map(|ended| compensate::standing_of(book, ended)))
                .collect()
        })?)
    }
}

impl State {
    fn deployment_with(&self, work: &Work) -> Result<Deployment> {
        match work {
            Work::Agent(agent) => self.deployment_of(agent),
            Work::Call(id) => match self.show(id)? {
                (deployment, Found::Call { .. } | Found::Record { .. }) => Ok(deployment),
                _ => Err(Error::invalid(
                    format!("{id} is not a call"),
                    "`belay log --effects` shows the calls that changed something",
                )),
            },
            Work::Runs(runs) => {
                let has_all = |book: &mut Book<'_>| {
                    runs.iter().try_fold(runs.first().map(drop), |all, run| {
                        Ok(all.and(book.run(run)?.map(drop)))
                    })
                };
                Ok(self.find(&work.to_string(), "`belay runs` lists the runs", has_all)?.0)
            }
        }
    }

    /// The net change that some work made to files.
    pub fn diff(&self, undoing: &Undoing) -> Result<Diff> {
        let deployment = self.deployment_with(&undoing.work)?;
        let mut diff = Diff::default();
        for node in nodes_of(&deployment, undoing)?.into_iter().rev() {
            let part: Diff = match node {
                None => self
                    .journal()?
                    .diff(&undoing.selection(&deployment.name))
                    .map_err(Error::journal)?,
                Some(node) => {
                    ask_node(&deployment, &node, Job::Diff, undoing)?.ok_or_else(|| {
                        Error::Journal(format!("part of this diff is on {node}, which is down"))
                    })?
                }
            };
            diff.files.extend(part.files);
        }
        Ok(diff)
    }

    /// Works out what a rollback would do.
    pub fn plan_rollback(&self, undoing: &Undoing) -> Result<Planned> {
        let deployment = self.deployment_with(&undoing.work)?;
        deployment.ledger.write(|book| self.settle_dead(book))?;
        let mut planned = self.plan_here(deployment.clone(), undoing)?;
        planned.setting.sent = undoing.sent(&deployment)?;
        planned.setting.unmerged = self.unmerged_in(&deployment, &undoing.work)?;
        planned.nodes = nodes_of(&deployment, undoing)?;
        for node in planned.nodes.iter().flatten() {
            planned.elsewhere.add(node, ask_node(&deployment, node, Job::Plan, undoing)?);
        }
        Ok(planned)
    }

    /// The part of a rollback that this machine's journal holds.
    pub(crate) fn plan_here(&self, deployment: Deployment, undoing: &Undoing) -> Result<Planned> {
        let journal = self.journal()?;
        let plan =
            journal.plan_rollback(&undoing.selection(&deployment.name)).map_err(Error::journal)?;
        let setting = Setting {
            state: self.clone(),
            deployment,
            journal,
            sent: Vec::new(),
            unmerged: Vec::new(),
            undoing: undoing.clone(),
        };
        Ok(Planned { plan, setting, nodes: vec![None], elsewhere: RollbackReport::default() })
    }
}

impl Planned {
    pub fn deployment(&self) -> &Deployment {
        &self.setting.deployment
    }

    /// What would become of each path and request.
    pub fn report(&self) -> RollbackReport {
        self.setting.describe(None, true, self.plan.report()).with(self.elsewhere.clone())
    }

    /// Restores the files. `progress` is told how many of how many are done.
    pub fn apply(self, by: &str, progress: &mut dyn FnMut(u64, u64)) -> Result<RollbackReport> {
        let Self { mut plan, setting, nodes, .. } = self;
        let mut elsewhere = RollbackReport::default();
        let mut order = |node: String| {
            let job = Job::RollBack { by: by.to_owned() };
            let part = ask_node(&setting.deployment, &node, job, &setting.undoing);
            part.map(|part| elsewhere.add(&node, part))
        };
        // Nodes can share files, so later work is undone first, and may have been in this one's way.
        let mut nodes = nodes.into_iter();
        let later: Vec<_> = nodes.by_ref().map_while(|node| node).collect();
        if !later.is_empty() {
            later.into_iter().try_for_each(&mut order)?;
            plan = setting
                .journal
                .plan_rollback(&setting.undoing.selection(&setting.deployment.name))
                .map_err(Error::journal)?;
        }
        let here = setting.apply(plan, by, progress)?;
        nodes.flatten().try_for_each(order)?;
        Ok(here.with(elsewhere))
    }
}

impl Setting {
    fn apply(
        &self,
        plan: Plan,
        by: &str,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<RollbackReport> {
        let paths = plan.report().restored() as u64;
        if paths == 0 {
            return Ok(self.describe(None, false, plan.report()));
        }
        let (ledger, mut lock) = (&self.deployment.ledger, lock(&self.journal)?);
        let (id, at) = ledger.write(|book| {
            let (id, of) = (book.next_id('u'), self.undoing.work.to_string());
            book.append(Event::Rollback { call: id.clone(), of, paths, by: by.to_owned() })?;
            Ok((id, book.now().as_microsecond()))
        })?;
        ledger.sync()?;
        let (deployment, agent) = (self.deployment.name.clone(), OPERATOR.to_owned());
        let origin = Origin { deployment, agent, run: id.clone(), call: id.clone(), at };
        let report = lock.rollback(plan, &origin, progress).map_err(Error::journal)?;
        drop(lock);
        self.journal.flush().map_err(Error::journal)?;
        Ok(self.describe(report.commit.map(|_| id), false, &report))
    }

    fn describe(&self, id: Option<String>, dry_run: bool, report: &Report) -> RollbackReport {
        let path = |found: &belay_files::PathOutcome| {
            let (outcome, reason, saved) = match &found.outcome {
                Outcome::Restored => (PathOutcome::Restored, None, None),
                Outcome::Removed => (PathOutcome::Removed, None, None),
                Outcome::AlreadyRestored => (PathOutcome::AlreadyRestored, None, None),
                Outcome::Conflict { reason, saved } => {
                    (PathOutcome::Conflict, Some(reason.clone()), *saved)
                }
                Outcome::Impossible { reason } => {
                    (PathOutcome::Impossible, Some(reason.clone()), None)
                }
            };
            let (saved, reason) = match saved
                .filter(|_| !dry_run)
                .map(|saved| self.offer(saved, &found.path))
                .transpose()
            {
                Ok(saved) => (saved.map(|copy| copy.display().to_string()), reason),
                Err(error) => (
                    None,
                    reason.map(|reason| {
                        format!("{reason}; its saved copy cannot be offered: {error}")
                    }),
                ),
            };
            PathReport {
                path: found.path.display().to_string(),
                outcome,
                reason,
                saved,
                node: None,
            }
        };
        RollbackReport {
            id,
            dry_run,
            paths: report.paths.iter().map(path).collect(),
            requests: self.sent.clone(),
            unmerged: self.unmerged.clone(),
            ..RollbackReport::default()
        }
    }

    /// Writes out the earlier content of a file that is in conflict, where only the owner can read it.
    fn offer(&self, saved: SavedCopy, of: &Path) -> Result<PathBuf> {
        let folder = self
            .state
            .folder_of(&self.deployment.name)
            .join(OFFERED)
            .join(format!("{}-{}", saved.commit.0, saved.step));
        let copy =
            self.state.private_folder(folder)?.join(of.file_name().unwrap_or(of.as_os_str()));
        let mut file = tempfile::NamedTempFile::new_in(copy.parent().unwrap_or(&copy))
            .map_err(Error::io("write", &copy))?;
        self.journal.export(saved, &mut file).map_err(Error::journal)?;
        file.persist(&copy).map_err(|error| Error::io("write", &copy)(error.error))?;
        Ok(copy)
    }
}
