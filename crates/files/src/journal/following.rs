//! Following files through the moves among some steps.

use std::{
    collections::{BTreeMap, HashSet},
    path::{Component, Path, PathBuf},
};

use super::{CommitId, select::Selected, store::Record};
use crate::{
    path::{self, PathSet},
    step::{self, MountPoint, Object, Shape, Step},
};

/// The host paths that a host path, a guest path or a path from the top of a mount may stand for.
fn on_host(given: &Path, mounts: &[MountPoint]) -> Vec<String> {
    let plain: PathBuf = given.components().filter(|part| *part != Component::CurDir).collect();
    let Some(given) = plain.to_str() else { return Vec::new() };
    let in_mount = |mount: &MountPoint| match given.starts_with('/') {
        false => Some(path::join(step::root_of(mounts, &mount.host), given)),
        true if path::within(&mount.guest, given) => Some(mount.host.clone()),
        true => Some(path::join(&mount.host, path::below(given, &mount.guest)?)),
    };
    let as_host = given.starts_with('/').then(|| given.to_owned());
    mounts.iter().filter(|mount| mount.writable).filter_map(in_mount).chain(as_host).collect()
}

struct Follower<'a> {
    wanted: &'a PathSet,
    /// The other names of what is wanted, at this point in the steps.
    names: PathSet,
}

impl Follower<'_> {
    fn covers(&self, path: &str) -> bool {
        self.wanted.covers(path) || self.names.covers(path)
    }

    fn overlaps(&self, path: &str) -> bool {
        self.wanted.overlaps(path) || self.names.overlaps(path)
    }

    fn bears_on(&self, step: &Step) -> bool {
        match step {
            Step::Move { .. } => step.paths().any(|end| self.overlaps(end)),
            // A file cannot come back without the folders that were removed with it.
            Step::Remove { path, object: Object { shape: Shape::Folder, .. }, .. } => {
                self.overlaps(path)
            }
            _ => self.covers(step.path()),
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

    /// Goes on over a step. What is done under a name that is to be taken back must go back first.
    fn go_on(&mut self, step: &Step, is_chosen: bool) -> bool {
        let links = matches!(step, Step::Link { existing, .. } if self.covers(existing));
        let bears = is_chosen || links || self.bears_on(step);
        if let Step::Move { from: freed, .. } | Step::Remove { path: freed, .. } = step {
            self.names.take_within(freed);
        }
        if bears && step.source().is_some() {
            self.names.insert(step.path());
        }
        bears
    }
}

/// For each step of the records, which are oldest first, whether it bears on one of the paths.
pub fn bearing_on(paths: &[PathBuf], records: &[&Record]) -> Vec<bool> {
    let mut wanted = PathSet::default();
    for (given, record) in
        paths.iter().flat_map(|it| records.iter().map(move |record| (it, record)))
    {
        on_host(given, &record.mounts).iter().for_each(|host| wanted.insert(host));
    }
    let steps = records.iter().flat_map(|record| &record.steps);
    let [mut back, mut on] =
        [(); 2].map(|()| Follower { wanted: &wanted, names: PathSet::default() });
    let chosen: Vec<bool> = steps.clone().rev().map(|step| back.go_back(step)).collect();
    steps.zip(chosen.into_iter().rev()).map(|(step, is_chosen)| on.go_on(step, is_chosen)).collect()
}

/// Gives the steps that still stand the paths that their files have now, where an earlier rollback
/// has moved those back from under them.
pub fn through_undone_moves(commits: &mut [Selected], undone: &HashSet<(CommitId, usize)>) {
    let mut moved_back = BTreeMap::<String, String>::new();
    let now = |moved_back: &BTreeMap<String, String>, then: &str| {
        let folder = path::ancestors(then).find_map(|above| moved_back.get_key_value(above));
        folder.map_or_else(|| then.to_owned(), |(was, is)| path::rebase(then.to_owned(), was, is))
    };
    for commit in commits {
        for (index, step) in commit.record.steps.iter_mut().enumerate() {
            let freed = match &*step {
                Step::Move { from: freed, .. } | Step::Remove { path: freed, .. } => {
                    Some(freed.clone())
                }
                _ => None,
            };
            match (undone.contains(&(commit.row.id, index)), &*step) {
                (true, Step::Move { from, to, .. }) => {
                    let back = now(&moved_back, from);
                    let inner =
                        Vec::from_iter(moved_back.extract_if(path::inside(from), |_, _| true));
                    let inner =
                        inner.into_iter().map(|(was, is)| (path::rebase(was, from, to), is));
                    moved_back.extend(inner.chain([(to.clone(), back)]));
                }
                (false, _) if !moved_back.is_empty() => {
                    step.paths_mut().for_each(|path| *path = now(&moved_back, path));
                }
                _ => {}
            }
            freed.and_then(|freed| moved_back.remove(&freed));
        }
    }
}
