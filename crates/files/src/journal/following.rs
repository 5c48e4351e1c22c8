//! Which steps bear on some paths, under whatever names their files had at the time.

use std::{
    collections::{HashMap, HashSet},
    path::{Component, Path, PathBuf},
};

use super::{select::Selected, strays::StepId};
use crate::{
    FileKind,
    path::{self, PathSet},
    step::{self, MountPoint, Step},
};

/// The host paths that a host path, a guest path or a path from the top of a mount may stand for.
fn on_host(given: &Path, mounts: &[MountPoint]) -> Vec<String> {
    let mut plain = PathBuf::new();
    for part in given.components().filter(|part| *part != Component::CurDir) {
        if !(part == Component::ParentDir && plain.pop()) {
            plain.push(part);
        }
    }
    let Some(given) = plain.to_str() else { return Vec::new() };
    let in_mount = |mount: &MountPoint| match given.starts_with('/') {
        false => Some(path::join(step::root_of(mounts, &mount.host), given)),
        true if path::within(&mount.guest, given) => Some(mount.host.clone()),
        true => Some(path::join(&mount.host, path::below(given, &mount.guest)?)),
    };
    let as_host = given.starts_with('/').then(|| given.to_owned());
    mounts.iter().filter(|mount| mount.writable).filter_map(in_mount).chain(as_host).collect()
}

fn removes_folder(step: &Step) -> bool {
    matches!(step, Step::Remove { .. }) && step.kind() == Some(FileKind::Directory)
}

struct Follower {
    wanted: PathSet,
    /// The other names of what is wanted, at this point in the steps.
    names: PathSet,
    /// Where chosen steps would put something back.
    vacated: PathSet,
}

impl Follower {
    fn covers(&self, path: &str) -> bool {
        self.wanted.covers(path) || self.names.covers(path)
    }

    fn bears_on(&self, step: &Step) -> bool {
        let overlaps = |path| {
            self.wanted.overlaps(path)
                || self.names.overlaps(path)
                || self.vacated.inside(path).next().is_some()
        };
        // Nothing can come back without the folders that were moved or removed with it.
        match matches!(step, Step::Move { .. }) || removes_folder(step) {
            true => step.paths().any(overlaps),
            false => self.covers(step.path()),
        }
    }

    /// Goes back over a step, to find what was done to a file before it came to a wanted path.
    fn go_back(&mut self, step: &Step) -> bool {
        let bears = self.bears_on(step);
        match step {
            Step::Move { from, to, .. } => {
                let whole = self.covers(to).then(|| to.clone());
                let parts = self.wanted.inside(to).cloned().chain(self.names.take_within(to));
                for name in parts.chain(whole) {
                    self.names.insert(&path::rebase(name, to, from));
                }
            }
            Step::Create { path, .. } | Step::Link { path, .. } => {
                self.names.take_within(path);
            }
            _ => {}
        }
        bears
    }

    /// Goes on over a step. What stands in the way of undoing a chosen step is chosen too.
    fn go_on(&mut self, step: &Step, is_chosen: bool, ends_taken: &HashMap<&str, bool>) -> bool {
        let links = matches!(step, Step::Link { existing, .. } if self.covers(existing));
        let bears = is_chosen || links || self.bears_on(step);
        if let Some(freed) = step.frees() {
            self.names.take_within(freed);
            match (bears, ends_taken.get(freed)) {
                (true, Some(true)) if !removes_folder(step) => self.wanted.insert(freed),
                (true, _) => self.vacated.insert(freed),
                (false, _) => {}
            }
        }
        if bears && step.source().is_some() {
            self.names.insert(step.path());
        }
        bears
    }
}

/// Keeps the steps that bear on one of the paths, if any are given. Names are not followed through
/// the steps that are `undone`.
pub fn narrow(commits: &mut Vec<Selected>, paths: &[PathBuf], undone: &HashSet<StepId>) {
    if paths.is_empty() {
        return;
    }
    let (mut wanted, mut ends_taken, mut steps) = (PathSet::default(), HashMap::new(), Vec::new());
    for commit in commits.iter() {
        let hosts = paths.iter().flat_map(|given| on_host(given, &commit.record.mounts));
        hosts.for_each(|host| wanted.insert(&host));
        let stands = |index| !undone.contains(&(commit.row.id, index));
        steps.extend(commit.steps().map(|(index, step)| (step, stands(index))));
    }
    for (step, _) in steps.iter().filter(|(_, stands)| *stands) {
        ends_taken.insert(step.path(), true);
        ends_taken.extend(step.frees().map(|freed| (freed, false)));
    }
    let mut follower = Follower { wanted, names: PathSet::default(), vacated: PathSet::default() };
    let mut chosen = vec![false; steps.len()];
    for (&(step, stands), is_chosen) in steps.iter().zip(&mut chosen).rev() {
        *is_chosen = if stands { follower.go_back(step) } else { follower.bears_on(step) };
    }
    follower.names = PathSet::default();
    for ((step, _), is_chosen) in steps.iter().zip(&mut chosen).filter(|((_, stands), _)| *stands) {
        *is_chosen = follower.go_on(step, *is_chosen, &ends_taken);
    }
    let mut chosen = chosen.into_iter();
    for Selected { record, chosen: kept, .. } in commits.iter_mut() {
        *kept = with_replaced(&record.steps, &Vec::from_iter(chosen.by_ref().take(kept.len())));
    }
    commits.retain(|commit| !commit.chosen.is_empty());
}

/// The chosen steps of a commit, and the removals of what their moves replaced.
fn with_replaced(steps: &[Step], chosen: &[bool]) -> Vec<usize> {
    let marked = || steps.iter().zip(chosen.iter().copied());
    let moves =
        marked().filter(|(step, is_chosen)| *is_chosen && matches!(step, Step::Move { .. }));
    let targets: HashSet<&str> = moves.map(|(step, _)| step.path()).collect();
    let is_replaced =
        |step: &Step| matches!(step, Step::Remove { .. }) && targets.contains(step.path());
    let kept =
        marked().enumerate().filter(|(_, (step, is_chosen))| *is_chosen || is_replaced(step));
    kept.map(|(index, _)| index).collect()
}
