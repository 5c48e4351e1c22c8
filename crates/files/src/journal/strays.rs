//! Finding what some work made, where a move that the rollback leaves standing has taken it away.

use std::collections::{BTreeMap, HashSet};

use super::{CommitId, Journal, Result};
use crate::{JournalError, host::Host, path, step::Step};

/// A commit, and the place of a step in it.
pub type StepId = (CommitId, usize);

/// What became of things that are no longer where they were made.
pub struct Strays {
    /// The names under which some live on.
    pub living: Vec<String>,
    /// The steps that made what a later commit moved or removed.
    pub displaced: HashSet<StepId>,
}

struct Made {
    by: StepId,
    /// It was removed, by a step that is being undone.
    comes_back: bool,
}

impl Journal {
    /// Follows what the steps `missing` made through all later commits.
    pub(super) fn strays(
        &self,
        missing: &HashSet<StepId>,
        undone: &HashSet<StepId>,
        undoing: &HashSet<StepId>,
        last: u64,
    ) -> Result<Strays> {
        let oldest = missing.iter().map(|(commit, _)| commit.number() - 1).min().unwrap_or(last);
        let mut live = BTreeMap::<String, Made>::new();
        let mut displaced = HashSet::new();
        for row in self.0.store.rows(oldest, last, |_| true)? {
            let steps = match self.0.store.record(row.id) {
                // It may be another run's, and must not hold up this rollback.
                Err(JournalError::Damaged(_)) => continue,
                record => record?.steps,
            };
            for (id, step) in (0..).map(|index| (row.id, index)).zip(steps) {
                match step {
                    Step::Move { from, to, .. } => {
                        let mut moved = path::carried(&mut live, &from, &to);
                        moved.extend(live.remove(&from).map(|made| (to, made)));
                        displaced.extend(moved.iter().map(|(_, made)| made.by));
                        live.extend(moved);
                    }
                    Step::Remove { path, .. } if undoing.contains(&id) => {
                        live.entry(path).and_modify(|made| made.comes_back = true);
                    }
                    Step::Remove { path, .. } if !undone.contains(&id) => {
                        displaced.extend(live.remove(&path).map(|made| made.by));
                    }
                    Step::Create { path, .. } | Step::Link { path, .. }
                        if missing.contains(&id) =>
                    {
                        live.insert(path, Made { by: id, comes_back: false });
                    }
                    _ => {}
                }
            }
        }
        let mut host = Host::default();
        live.retain(|name, made| {
            displaced.contains(&made.by)
                && (made.comes_back || !matches!(host.find(name), Ok(None)))
        });
        Ok(Strays { living: live.into_keys().collect(), displaced })
    }
}
