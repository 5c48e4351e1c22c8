//! Absolute paths with no `.`, `..`, links or doubled slashes, which is all that this crate keeps.

use std::collections::{BTreeMap, BTreeSet};

/// The folder and the last name. The root is its own folder, under the name `.`.
pub fn split(path: &str) -> (&str, &str) {
    match path.rsplit_once('/') {
        Some(("", "")) | None => ("/", "."),
        Some(("", name)) => ("/", name),
        Some(parts) => parts,
    }
}

pub fn join(folder: &str, rest: &str) -> String {
    if rest.is_empty() {
        return folder.to_owned();
    }
    [folder.trim_end_matches('/'), "/", rest].concat()
}

/// What follows `folder` in `path`, if `path` is that folder or lies in it.
pub fn below<'a>(path: &'a str, folder: &str) -> Option<&'a str> {
    match path.strip_prefix(folder.trim_end_matches('/'))? {
        "" => Some(""),
        rest => rest.strip_prefix('/'),
    }
}

pub fn within(path: &str, folder: &str) -> bool {
    below(path, folder).is_some()
}

/// Where `path` is once `from` has moved to `to`.
pub fn rebase(path: String, from: &str, to: &str) -> String {
    below(&path, from).map(|rest| join(to, rest)).unwrap_or(path)
}

pub fn names(path: &str) -> impl DoubleEndedIterator<Item = &str> {
    path.split('/').filter(|name| !name.is_empty())
}

/// The path itself, then each folder above it but the root.
pub fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(path), |path| {
        path.rsplit_once('/').map(|(folder, _)| folder).filter(|folder| !folder.is_empty())
    })
}

/// The keys of a sorted collection that lie strictly inside `folder`.
pub fn inside(folder: &str) -> std::ops::Range<String> {
    // `0` is the character after `/`.
    format!("{folder}/")..format!("{folder}0")
}

/// Takes out the entries that lie inside `from`, under the paths that they have once it is `to`.
pub fn carried<T>(entries: &mut BTreeMap<String, T>, from: &str, to: &str) -> Vec<(String, T)> {
    let taken = entries.extract_if(inside(from), |_, _| true);
    taken.map(|(path, value)| (rebase(path, from, to), value)).collect()
}

/// Paths, asked whether one of them is, holds or lies in another.
#[derive(Default)]
pub struct PathSet(BTreeSet<String>);

impl PathSet {
    pub fn insert(&mut self, path: &str) {
        self.0.insert(path.to_owned());
    }

    pub fn covers(&self, path: &str) -> bool {
        !self.0.is_empty() && ancestors(path).any(|above| self.0.contains(above))
    }

    pub fn overlaps(&self, path: &str) -> bool {
        !self.0.is_empty() && (self.covers(path) || self.inside(path).next().is_some())
    }

    pub fn inside(&self, folder: &str) -> impl Iterator<Item = &String> {
        self.0.range(inside(folder))
    }

    /// Takes out `path`, and all that lies in it.
    pub fn take_within(&mut self, path: &str) -> Vec<String> {
        self.0.take(path).into_iter().chain(self.0.extract_if(inside(path), |_| true)).collect()
    }
}
