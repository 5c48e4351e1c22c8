//! Following each file through a series of steps, from its first path to its last.

use std::{collections::BTreeMap, ops::ControlFlow, path::Path};

use rustix::io::Errno;

use crate::{
    FileKind,
    host::{self, Time},
    journal::Beneath,
    path::{self, rebase},
    step::{self, MountPoint, Step},
};

/// The steps of one commit.
pub struct Source<'a> {
    pub mounts: &'a [MountPoint],
    pub steps: Vec<&'a Step>,
    /// `None` until it is committed.
    pub made: Option<Time>,
}

#[derive(Clone)]
pub struct Track<'a> {
    pub root: &'a str,
    /// Where it was before the steps, and where it is after them.
    pub first: Option<String>,
    pub last: Option<String>,
    /// Where its content was before the steps: its first path, or that of the file it is a link to.
    pub content_at: Option<String>,
    /// `Unknown` for a file or a link that no step has told apart.
    pub kind: FileKind,
    /// The steps that made, edited, timed or removed it, each with the index of its source.
    pub history: Vec<(usize, &'a Step)>,
}

impl<'a> Track<'a> {
    fn new(root: &'a str, first: Option<String>, kind: FileKind) -> Self {
        Self { root, content_at: first.clone(), first, last: None, kind, history: Vec::new() }
    }

    pub fn is_folder(&self) -> bool {
        self.kind == FileKind::Directory
    }
}

#[derive(Default)]
struct Tracker<'a> {
    live: BTreeMap<String, Track<'a>>,
    ended: Vec<Track<'a>>,
    /// The folders that were moved, in order.
    moves: Vec<(&'a str, &'a str)>,
}

impl<'a> Tracker<'a> {
    fn first_path(&self, path: &str) -> String {
        self.moves.iter().rev().fold(path.to_owned(), |path, (from, to)| rebase(path, to, from))
    }

    /// Takes out the track of what is at a path, starting one if it has been left alone so far.
    fn take(&mut self, root: &'a str, path: &str) -> Track<'a> {
        self.live
            .remove(path)
            .unwrap_or_else(|| Track::new(root, Some(self.first_path(path)), FileKind::Unknown))
    }

    fn follow(&mut self, source: usize, root: &'a str, step: &'a Step) {
        let mut track = match step {
            Step::Create { .. } => Track::new(root, None, FileKind::Unknown),
            Step::Link { existing, .. } => {
                let original = self.take(root, existing);
                self.live.insert(existing.clone(), original.clone());
                Track { first: None, ..original }
            }
            Step::Move { from, to, print } => {
                let track = Track { kind: print.kind, ..self.take(root, from) };
                if track.is_folder() {
                    let inside = path::carried(&mut self.live, from, to);
                    self.live.extend(inside);
                    self.moves.push((from, to));
                }
                track
            }
            _ => self.take(root, step.path()),
        };
        if step.source().is_none() {
            track.history.push((source, step));
        }
        track.kind = step.kind().unwrap_or(track.kind);
        match step {
            Step::Remove { .. } => self.ended.push(track),
            // What it takes the place of was removed by someone else.
            _ => self.ended.extend(self.live.insert(step.path().to_owned(), track)),
        }
    }

    /// A patch cannot move a folder, so each file that went with one is found on the host.
    fn add_carried(&mut self, made: Option<Time>, beneath: &mut Beneath) {
        let tracks = self.live.iter().filter(|(_, track)| track.is_folder());
        let moved = tracks.filter_map(|(last, track)| {
            Some((track.root, track.first.clone().filter(|first| first != last)?, last.clone()))
        });
        let known = self.live.values().chain(&self.ended).filter_map(|track| track.first.clone());
        let mut known: std::collections::HashSet<String> = known.collect();
        for (root, first, last) in moved.collect::<Vec<_>>() {
            let applied = made.is_some() && matches!(beneath.find(&last), Ok(Some(_)));
            let list = |folder: &Path| beneath.entries(folder.to_str().ok_or(Errno::NOENT)?);
            let _ = host::walk_with(if applied { &last } else { &first }, list, |found, entry| {
                let born = || {
                    found
                        .symlink_metadata()
                        .and_then(|metadata| metadata.created())
                        .ok()
                        .map(Time::from)
                };
                let Some(found) = found.to_str().filter(|_| !applied || born() <= made) else {
                    return ControlFlow::Continue(());
                };
                let (first, last) = if applied {
                    (self.first_path(found), found.to_owned())
                } else {
                    (
                        found.to_owned(),
                        self.moves
                            .iter()
                            .fold(found.to_owned(), |path, (from, to)| rebase(path, from, to)),
                    )
                };
                if !self.live.contains_key(&last) && known.insert(first.clone()) {
                    self.live.insert(last, Track::new(root, Some(first), entry.kind));
                }
                ControlFlow::Continue(())
            });
        }
    }
}

pub fn tracks<'a>(sources: &[Source<'a>], beneath: &mut Beneath) -> Vec<Track<'a>> {
    let mut tracker = Tracker::default();
    for (index, source) in sources.iter().enumerate() {
        for &step in &source.steps {
            tracker.follow(index, step::root_of(source.mounts, step.path()), step);
        }
    }
    tracker.add_carried(sources.last().and_then(|source| source.made), beneath);
    let live = tracker.live.into_iter().map(|(last, track)| Track { last: Some(last), ..track });
    live.chain(tracker.ended.into_iter().filter(|track| track.first.is_some())).collect()
}
