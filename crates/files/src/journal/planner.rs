//! What becomes of each path, as a rollback's steps are undone one by one.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{
    Journal, Outcome, PathOutcome, Report, Result, SavedCopy,
    select::Selected,
    store::{Saved, Undone},
    strays::{StepId, Strays},
    undo::{Attempt, Obstacle, Undoer},
};
use crate::{
    changes::Pending,
    error::At,
    image::Image,
    path::{self, PathSet},
    step::{Object, Shape, Step},
    tree::{NodeId, Tree},
};

/// What has been made of one path so far.
#[derive(Default)]
struct Progress {
    /// Once there is one, no earlier step may change the path.
    obstacle: Option<Outcome>,
    /// In spite of the obstacle, it is as it was before the earliest step so far.
    as_before: bool,
    /// Once every step is undone, nothing has this name.
    ends_free: bool,
    /// What was changed to restore it.
    nodes: Vec<NodeId>,
}

#[derive(Default)]
pub struct Planner<'a> {
    /// Under the names that they have once the steps so far are undone.
    paths: BTreeMap<String, Progress>,
    /// Both ends of each move that stays. The earlier steps' paths no longer mean the same there.
    stuck: PathSet,
    undone: Vec<(StepId, &'a Step, Option<NodeId>)>,
    /// The steps that made something which is no longer where they put it.
    missing: HashSet<StepId>,
}

impl<'a> Planner<'a> {
    pub fn undo(
        &mut self,
        undoer: &mut Undoer,
        selected: &Selected,
        index: usize,
        step: &'a Step,
        data: Option<&Saved>,
    ) -> Result<()> {
        let (commit, successions) = (selected.row.id, &selected.record.successions);
        let succession = successions.binary_search_by_key(&index, |succession| succession.step);
        let succession = succession.ok().and_then(|found| successions.get(found));
        let held =
            ends(step).any(|path| self.paths.get(path).is_some_and(|path| path.obstacle.is_some()));
        let attempt: Attempt = if step.paths().any(|path| self.stuck.covers(path)) {
            Err(Obstacle::Conflict("it was moved later, and could not be moved back"))
        } else {
            undoer.undo(step, data, succession, held)
        };
        let obstacle = match attempt {
            Ok(node) => {
                if !held {
                    self.undone.push(((commit, index), step, node));
                    self.carry_back(step);
                }
                if node.is_none() && matches!(step, Step::Create { .. } | Step::Link { .. }) {
                    self.missing.insert((commit, index));
                }
                for path in ends(step) {
                    let progress = self.paths.entry(path.to_owned()).or_default();
                    progress.nodes.extend(node);
                    progress.as_before |= !matches!(step, Step::SetTimes { .. });
                }
                return Ok(());
            }
            Err(Obstacle::Fatal(error)) => return Err(error).at(step.path()),
            Err(Obstacle::Impossible(reason)) => Outcome::Impossible { reason },
            Err(Obstacle::Conflict(reason)) => {
                Outcome::Conflict { reason: reason.to_owned(), saved: None }
            }
        };
        for path in ends(step) {
            if matches!(step, Step::Move { .. }) {
                self.stuck.insert(path);
            }
            let progress = self.paths.entry(path.to_owned()).or_default();
            progress.as_before = false;
            if let Outcome::Conflict { saved, .. } =
                progress.obstacle.get_or_insert_with(|| obstacle.clone())
            {
                match step {
                    Step::Edit { .. } | Step::Remove { .. } => {
                        *saved = saved_image(step).map(|image| SavedCopy {
                            commit,
                            step: index,
                            whole: image.is_whole(),
                        })
                    }
                    // Before this, there was no file.
                    Step::Create { .. } | Step::Link { .. } => *saved = None,
                    Step::Move { .. } | Step::SetTimes { .. } => {}
                }
            }
        }
        Ok(())
    }

    /// Lists the paths of a step that an earlier rollback undid.
    pub fn pass(&mut self, step: &Step) {
        ends(step).for_each(|path| _ = self.paths.entry(path.to_owned()).or_default());
    }

    /// Call once every step has been tried. `undone` are those that earlier rollbacks undid.
    pub fn conclude(
        &mut self,
        journal: &Journal,
        tree: &mut Tree,
        undone: &HashSet<StepId>,
        last: u64,
    ) -> Result<()> {
        let undoing = self.undone.iter().map(|(id, ..)| *id).collect();
        self.leave_standing(journal.strays(&self.missing, undone, &undoing, last)?);
        for (path, progress) in self.paths.iter_mut().filter(|(_, it)| !it.nodes.is_empty()) {
            progress.ends_free = matches!(tree.find(path), Ok((_, None)));
        }
        Ok(())
    }

    /// What lies in a folder that moves back is known by its old path from here on.
    fn carry_back(&mut self, step: &Step) {
        let Step::Move { from, to, .. } = step else { return };
        for (path, mut carried) in path::carried(&mut self.paths, to, from) {
            let progress = self.paths.entry(path).or_default();
            carried.nodes.append(&mut progress.nodes);
            if carried.obstacle.is_none() && progress.obstacle.is_some() {
                progress.nodes = carried.nodes;
            } else {
                *progress = carried;
            }
        }
    }

    /// What another commit took away can come back, so its making is left to be undone later. That
    /// is safe only while its path keeps its meaning, which undoing an earlier step there would end.
    fn leave_standing(&mut self, Strays { living, displaced }: Strays) {
        if displaced.is_empty() {
            return;
        }
        let mut changed = PathSet::default();
        // Oldest first.
        self.undone.reverse();
        self.undone.retain(|(id, step, _)| {
            let stands = displaced.contains(id) && !changed.covers(step.path());
            step.paths().filter(|_| !stands).for_each(|path| changed.insert(path));
            !stands
        });
        for path in living {
            let reason = "the work made it under another name, and it was moved here since".into();
            let progress = self.paths.entry(path).or_default();
            progress.obstacle.get_or_insert(Outcome::Conflict { reason, saved: None });
            progress.as_before = false;
        }
    }

    pub fn finish(self, pending: &Pending) -> (Vec<Undone>, Report) {
        let sequence = &pending.sequence;
        // Reversed, so that the first step of each wins.
        let by_node: HashMap<NodeId, usize> =
            sequence.subjects.iter().copied().zip(0..sequence.steps.len()).rev().collect();
        let by_path: HashMap<&str, usize> =
            sequence.steps.iter().map(Step::path).zip(0..sequence.steps.len()).rev().collect();
        let undoes = self.undone.into_iter().map(|((commit, index), step, node)| {
            let by = node.map_or_else(|| by_path.get(step.path()), |node| by_node.get(&node));
            Undone { commit, step: index, by: by.copied() }
        });
        let paths = self.paths.into_iter().map(|(path, progress)| {
            let outcome = match progress.obstacle {
                Some(obstacle) if !progress.as_before => obstacle,
                _ if progress.nodes.iter().any(|node| by_node.contains_key(node)) => {
                    if progress.ends_free { Outcome::Removed } else { Outcome::Restored }
                }
                _ => Outcome::AlreadyRestored,
            };
            PathOutcome { path: path.into(), outcome }
        });
        (undoes.collect(), Report { commit: None, paths: paths.collect() })
    }
}

/// The paths that a step changed.
fn ends(step: &Step) -> impl Iterator<Item = &str> {
    step.paths().skip(usize::from(matches!(step, Step::Link { .. })))
}

pub fn saved_image(step: &Step) -> Option<&Image> {
    match step {
        Step::Edit { before: image, .. }
        | Step::Remove { object: Object { shape: Shape::File(image), .. }, .. } => Some(image),
        _ => None,
    }
}
