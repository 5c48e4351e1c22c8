//! Rolling back: the selected steps are undone on an overlay, newest first, and the result is committed.

use std::{collections::HashSet, io::Write, path::PathBuf};

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::{
    CommitId, CommitLock, Journal, Origin, Result, Selection, following,
    planner::{Planner, saved_image},
    select::Selected,
    store::Undone,
    strays::StepId,
    undo::Undoer,
};
use crate::{
    CommitError, JournalError,
    changes::Pending,
    error::At,
    host::Host,
    image::{Readable, blocks, window, zeros},
};

/// How often a plan is made afresh when files change under it.
const ATTEMPTS: usize = 3;

/// A file as it was before the selected commits; `Journal::export` writes it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedCopy {
    pub commit: CommitId,
    pub step: usize,
    /// If not, only the changed ranges of a large file were saved, and the rest is taken from the file as it is.
    pub whole: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case", tag = "status")]
pub enum Outcome {
    Restored,
    /// Nothing has this name any more.
    Removed,
    /// It needed nothing.
    AlreadyRestored,
    /// Someone's later work is in the way, and was left alone.
    Conflict {
        reason: String,
        saved: Option<SavedCopy>,
    },
    Impossible {
        reason: String,
    },
}

impl Outcome {
    fn is_restored(&self) -> bool {
        matches!(self, Self::Restored | Self::Removed | Self::AlreadyRestored)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct PathOutcome {
    /// On the host.
    pub path: PathBuf,
    #[serde(flatten)]
    pub outcome: Outcome,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    /// The rollback's own commit, if it changed anything.
    pub commit: Option<CommitId>,
    pub paths: Vec<PathOutcome>,
}

impl Report {
    /// Whether no path is in conflict or impossible.
    pub fn is_complete(&self) -> bool {
        self.paths.iter().all(|path| path.outcome.is_restored())
    }

    /// How many paths it puts back as they were, which for some is to remove them.
    pub fn restored(&self) -> usize {
        let changes =
            |path: &&PathOutcome| matches!(path.outcome, Outcome::Restored | Outcome::Removed);
        self.paths.iter().filter(changes).count()
    }
}

/// A rollback that has been worked out, and has changed nothing.
pub struct Plan {
    selection: Selection,
    /// Commits made after the plan was shown are not part of it.
    up_to: u64,
    pending: Pending,
    undoes: Vec<Undone>,
    report: Report,
}

impl Plan {
    /// What the rollback would do.
    pub fn report(&self) -> &Report {
        &self.report
    }
}

impl Journal {
    /// Works out a rollback without changing anything: the dry run.
    pub fn plan_rollback(&self, selection: &Selection) -> Result<Plan> {
        self.plan(selection, self.settled()?.last)
    }

    fn plan(&self, selection: &Selection, up_to: u64) -> Result<Plan> {
        let mut attempt = 1;
        loop {
            match self.try_plan(selection, up_to) {
                Err(CommitError::Conflict { .. }) if attempt < ATTEMPTS => attempt += 1,
                Err(CommitError::Journal(error)) => return Err(error),
                planned => {
                    return planned.map_err(std::io::Error::other).at("the files to roll back");
                }
            }
        }
    }

    fn try_plan(
        &self,
        selection: &Selection,
        up_to: u64,
    ) -> std::result::Result<Plan, CommitError> {
        let control = self.0.control.read()?;
        let mut commits = self.select_whole(selection, up_to)?;
        let undone = self.undone_steps(&commits, control.last)?;
        following::narrow(&mut commits, &selection.paths, &undone);
        let other_names = self.other_names(&commits, control.last)?;
        let mut undoer = Undoer::new(&self.0.store, &commits, other_names);
        let mut planner = Planner::default();
        let mut mounts = Vec::new();
        for commit in commits.iter().rev() {
            let id = commit.row.id;
            let data = self.0.store.verified_data(id, &commit.record)?;
            for (index, step) in commit.steps().rev() {
                if undone.contains(&(id, index)) {
                    planner.pass(step);
                } else {
                    planner.undo(&mut undoer, commit, index, step, data.as_ref())?;
                }
            }
            for mount in &commit.record.mounts {
                if !mounts.contains(mount) {
                    mounts.push(mount.clone());
                }
            }
        }
        planner.conclude(self, &mut undoer.tree, &undone, control.last)?;
        let pending = Pending::new(Box::new(undoer.tree), mounts, self.epoch_of(&control))?;
        let pending = Pending { restored: undoer.restored, ..pending };
        let (undoes, report) = planner.finish(&pending);
        Ok(Plan { selection: selection.clone(), up_to, pending, undoes, report })
    }

    /// The steps that a rollback has undone, unless that was taken back.
    fn undone_steps(&self, commits: &[Selected], last: u64) -> Result<HashSet<StepId>> {
        let oldest = commits.first().map_or(last, |commit| commit.row.id.number());
        let mut undone = HashSet::new();
        for rollback in self.0.store.rows(oldest, last, |row| row.rollback)?.iter().rev() {
            let record = self.0.store.record(rollback.id)?;
            let is_intact =
                (0..record.steps.len()).all(|step| !undone.contains(&(rollback.id, step)));
            for Undone { commit, step, by } in record.undoes {
                if by.map_or(is_intact, |by| !undone.contains(&(rollback.id, by))) {
                    undone.insert((commit, step));
                }
            }
        }
        Ok(undone)
    }

    pub fn export(&self, saved: SavedCopy, out: &mut impl Write) -> Result<()> {
        let store = &self.0.store;
        let damaged = || JournalError::Damaged(saved.commit);
        let record = store.record(saved.commit)?;
        let step = record.steps.get(saved.step).ok_or_else(damaged)?;
        let (path, image) = (step.path(), saved_image(step).ok_or_else(damaged)?);
        // Oldest first, up to the first that needs nothing from the file as it is.
        let mut layers =
            vec![(image.clone(), store.verified_data(saved.commit, &record)?.ok_or_else(damaged)?)];
        let up_to = if image.is_whole() { 0 } else { self.settled()?.last };
        for row in store.rows(saved.commit.number(), up_to, |_| true)? {
            let record = store.record(row.id)?;
            if let Some(image) =
                record.steps.iter().filter(|step| step.path() == path).find_map(saved_image)
            {
                layers.push((
                    image.clone(),
                    store.verified_data(row.id, &record)?.ok_or(JournalError::Damaged(row.id))?,
                ));
                if image.is_whole() {
                    break;
                }
            }
        }
        let whole = layers.last().is_some_and(|(image, _)| image.is_whole());
        let file =
            (!whole).then(|| Host::default().open(path, OFlags::RDONLY)).transpose().at(path)?;
        for block in blocks(0..image.size) {
            let mut bytes = zeros(&block);
            let up_to = |end: u64| block.start..end.clamp(block.start, block.end);
            if let Some(file) = &file {
                window(&mut bytes, block.start, up_to(file.size()))
                    .and_then(|part| file.read_at(block.start, part))
                    .at(path)?;
            }
            for (image, data) in layers.iter().rev() {
                window(&mut bytes, block.start, up_to(image.keep).end..block.end).at(path)?.fill(0);
                image.overlay(data, block.start, &mut bytes).at(path)?;
            }
            out.write_all(&bytes).at("the exported copy")?;
        }
        Ok(())
    }
}

impl CommitLock {
    /// Carries out a plan as one commit of `origin`, calling `progress(done, total)`. If a file has
    /// changed since the plan was made, it plans again, for the same commits.
    pub fn rollback(
        &mut self,
        mut plan: Plan,
        origin: &Origin,
        progress: &mut dyn FnMut(u64, u64),
    ) -> std::result::Result<Report, CommitError> {
        let mut attempt = 1;
        loop {
            // Another rollback may have undone the same steps.
            let current = plan.pending.epoch.lasts_until(self.epoch());
            let landed = current.then(|| self.carry_out(&plan, origin, progress));
            match landed {
                None | Some(Err(CommitError::Conflict { .. })) if attempt <= ATTEMPTS => {
                    attempt += 1
                }
                None => return Err(plan.pending.failure(rustix::io::Errno::STALE)),
                Some(landed) => return Ok(Report { commit: landed?, ..plan.report }),
            }
            self.recover()?;
            plan = self.journal.plan(&plan.selection, plan.up_to)?;
        }
    }

    fn carry_out(
        &mut self,
        plan: &Plan,
        origin: &Origin,
        progress: &mut dyn FnMut(u64, u64),
    ) -> std::result::Result<Option<CommitId>, CommitError> {
        self.validate(&plan.pending)?;
        let has_steps = !plan.pending.sequence.steps.is_empty();
        has_steps
            .then(|| self.land(&plan.pending, origin, plan.undoes.clone(), progress))
            .transpose()
    }
}
