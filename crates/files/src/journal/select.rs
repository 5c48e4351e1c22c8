//! Choosing commits, and showing what they did.

use std::{collections::HashSet, path::PathBuf, rc::Rc};

use serde::{Deserialize, Serialize};

use super::{
    Beneath, CommitId, Journal, Origin, Result, following,
    store::{Record, Row},
};
use crate::{ChangedPath, Diff, changes::changed_paths, diff, image::Readable, step::Step};

/// Commits that meet all that is given. A rollback's own commit is chosen only by its call or its
/// run, and never together with what it undid, so repeating a selection never takes it back.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selection {
    pub deployment: Option<String>,
    pub agent: Option<String>,
    /// Empty for any run.
    pub runs: Vec<String>,
    pub call: Option<String>,
    /// Unix microseconds.
    pub since: Option<i64>,
    /// Host paths, guest paths, or paths relative to the mount; a folder stands for all that is in
    /// it. Files are followed through moves. Empty for all paths.
    pub paths: Vec<PathBuf>,
}

impl Selection {
    fn takes(&self, row: &Row, runs: &HashSet<&String>) -> bool {
        let Origin { deployment, agent, run, call, at } = &row.origin;
        let equal = [(&self.deployment, deployment), (&self.agent, agent), (&self.call, call)];
        equal.iter().all(|(wanted, actual)| wanted.as_ref().is_none_or(|wanted| wanted == *actual))
            && (runs.is_empty() || runs.contains(run))
            && self.since.is_none_or(|since| *at >= since)
            && (!row.rollback || self.call.is_some() || !runs.is_empty())
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct CommitInfo {
    pub id: CommitId,
    pub origin: Origin,
    pub rollback: bool,
    pub paths: Vec<ChangedPath>,
}

pub(super) struct Selected {
    pub row: Row,
    pub record: Record,
    pub chosen: Vec<usize>,
}

impl Selected {
    /// The chosen steps, with their places in the commit.
    pub fn steps(&self) -> impl DoubleEndedIterator<Item = (usize, &Step)> {
        self.chosen.iter().filter_map(|&index| Some((index, self.record.steps.get(index)?)))
    }
}

impl Journal {
    /// The selected commits up to an id, oldest first, with all their steps whatever their paths.
    pub(super) fn select_whole(&self, selection: &Selection, up_to: u64) -> Result<Vec<Selected>> {
        let runs = selection.runs.iter().collect();
        let rows = self.0.store.rows(0, up_to, |row| selection.takes(row, &runs))?;
        let ids: HashSet<CommitId> = rows.iter().map(|row| row.id).collect();
        let mut selected = Vec::new();
        for row in rows {
            let record = self.0.store.record(row.id)?;
            if !record.undoes.iter().any(|undone| ids.contains(&undone.commit)) {
                selected.push(Selected { row, chosen: (0..record.steps.len()).collect(), record });
            }
        }
        Ok(selected)
    }

    fn select(&self, selection: &Selection) -> Result<Vec<Selected>> {
        let mut commits = self.select_whole(selection, self.settled()?.last)?;
        following::narrow(&mut commits, &selection.paths, &HashSet::new());
        Ok(commits)
    }

    /// Oldest first.
    pub fn commits(&self, selection: &Selection) -> Result<Vec<CommitInfo>> {
        let describe = |commit: Selected| CommitInfo {
            paths: changed_paths(&commit.record.mounts, commit.steps().map(|(_, step)| step)),
            id: commit.row.id,
            origin: commit.row.origin,
            rollback: commit.row.rollback,
        };
        Ok(self.select(selection)?.into_iter().map(describe).collect())
    }

    /// The net change that the selected commits made, whether or not it has been rolled back.
    pub fn diff(&self, selection: &Selection) -> Result<Diff> {
        let selected = self.select(selection)?;
        let sources = selected.iter().map(|commit| diff::Source {
            mounts: &commit.record.mounts,
            steps: commit.steps().map(|(_, step)| step).collect(),
            made: Some(commit.record.made),
        });
        let mut last: Option<(usize, Rc<dyn Readable>)> = None;
        diff::net(&sources.collect::<Vec<_>>(), Beneath::default(), &mut |index| {
            if let Some((_, data)) = last.as_ref().filter(|(known, _)| *known == index) {
                return Ok(Rc::clone(data));
            }
            let id = selected.get(index).map_or(CommitId(0), |commit| commit.row.id);
            Ok(Rc::clone(&last.insert((index, Rc::new(self.0.store.data(id)?))).1))
        })
    }
}
