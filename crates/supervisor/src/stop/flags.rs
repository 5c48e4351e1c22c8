//! Stop flags: one file for each stopped scope, outside the database.
//!
//! The scope is the file's name, so a flag needs no space on the disk. Whatever cannot be read
//! here stops everything.

use std::fs::DirBuilder;
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use belay_ledger::StopScope;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use url::form_urlencoded;

use super::{Target, covers};
use crate::stamp::Stamp;

const EVERYTHING: &str = "everything";

/// Empty files that become flags by renaming, when the disk can hold no new file. The first is kept
/// for the stop of everything, so that one is always possible.
const SPARES: [&str; 4] = [".spare-0", ".spare-1", ".spare-2", ".spare-3"];

/// Who set a stop, and why. Only the time survives a full disk.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Why {
    pub by: Option<String>,
    pub reason: Option<String>,
    pub at: Option<Timestamp>,
}

/// A stop in force.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Stop {
    pub scope: StopScope,
    #[serde(flatten)]
    pub why: Why,
    #[serde(skip)]
    file: PathBuf,
}

impl Stop {
    /// A stop of which only the scope is known.
    pub fn on(scope: StopScope) -> Self {
        Self { scope, why: Why::default(), file: PathBuf::new() }
    }
}

fn file_name(scope: &StopScope) -> String {
    let StopScope { deployment, agent, tool, run } = scope;
    let parts = [("deployment", deployment), ("agent", agent), ("tool", tool), ("run", run)];
    let given = parts.into_iter().filter_map(|(key, value)| Some((key, value.as_ref()?)));
    let name = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
    if name.is_empty() { EVERYTHING.to_owned() } else { name }
}

/// A name that belay did not write gives the scope of everything.
fn scope_of(name: &str) -> StopScope {
    let pairs = form_urlencoded::parse(name.as_bytes());
    let object = pairs.map(|(key, value)| (key.into_owned(), value.into())).collect();
    let scope = serde_json::from_value(serde_json::Value::Object(object)).ok();
    scope.filter(|scope| file_name(scope) == name).unwrap_or_default()
}

/// The folder of flags, and this process's last reading of it.
pub(crate) struct Flags {
    folder: PathBuf,
    last: Mutex<Option<(Stamp, Arc<[Stop]>)>>,
}

impl Flags {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, last: Mutex::default() }
    }

    /// Puts back the spares that were used. Without them only the full disk is not provided for.
    pub fn restock(&self) {
        for spare in SPARES.map(|spare| self.folder.join(spare)) {
            if !spare.exists() {
                let _ = std::fs::File::create_new(spare);
            }
        }
    }

    /// Sets a flag. It binds every process at once, and survives a power cut after [`Self::sync`].
    pub fn set(&self, scope: &StopScope, why: &Why) -> io::Result<()> {
        let flag = self.folder.join(file_name(scope));
        let text = serde_json::to_vec(why)?;
        // Its absence stops everything, but only until the next process makes it again.
        let _ = DirBuilder::new().mode(0o700).create(&self.folder);
        // A flag that stands keeps its first reason and time.
        match std::fs::File::create_new(&flag).and_then(|mut file| file.write_all(&text)) {
            Err(error) if !flag.exists() => {
                let take = |spare: &str| std::fs::rename(self.folder.join(spare), &flag).is_ok();
                let kept = usize::from(*scope != StopScope::default());
                if SPARES.into_iter().skip(kept).any(take) { Ok(()) } else { Err(error) }
            }
            _ => Ok(()),
        }
    }

    /// Sets a flag anew, so that it cannot be taken for one that was resumed since it was first set.
    pub fn replace(&self, scope: &StopScope, why: &Why) -> io::Result<()> {
        // Any file in the folder itself would be a stop.
        let mut draft =
            tempfile::NamedTempFile::new_in(self.folder.parent().unwrap_or(&self.folder))?;
        draft.write_all(&serde_json::to_vec(why)?)?;
        draft.persist(self.folder.join(file_name(scope)))?;
        self.sync()
    }

    pub fn sync(&self) -> io::Result<()> {
        std::fs::File::open(&self.folder)?.sync_all()
    }

    pub fn clear(&self, stop: &Stop) -> io::Result<()> {
        // A fleet's stop need not have a flag here, and any process may clear one that it has.
        if stop.file.symlink_metadata().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        {
            return Ok(());
        }
        std::fs::remove_file(&stop.file).or_else(|error| match stop.file.is_dir() {
            true => std::fs::remove_dir(&stop.file),
            false => Err(error),
        })
    }

    /// Every stop in force. This costs one `stat` while nothing changes.
    pub fn current(&self) -> Arc<[Stop]> {
        self.in_force_after(Instant::now())
    }

    fn in_force_after(&self, asked: Instant) -> Arc<[Stop]> {
        let mut last = self.last.lock();
        if let Some((stamp, stops)) = &*last
            && stamp.is_current(asked)
        {
            return stops.clone();
        }
        let stamp = Stamp::new(self.folder.clone(), SystemTime::now());
        match read(&self.folder) {
            Ok(stops) => last.insert((stamp, stops.into())).1.clone(),
            Err(error) => {
                *last = None;
                let reason = Some(format!("the stop flags cannot be read: {error}"));
                let why = Why { reason, ..Why::default() };
                Arc::new([Stop { scope: StopScope::default(), why, file: self.folder.clone() }])
            }
        }
    }

    /// Makes the next look a real one, however coarse the folder's timestamps are.
    pub fn forget(&self) {
        *self.last.lock() = None;
    }

    /// Whether a flag here covers the target, or a stop that its fleet has on record.
    ///
    /// One look serves a whole transaction. A kill that comes during it calls [`Self::forget`]
    /// before it counts this process's calls, so it misses none.
    pub fn stops_with(&self, book: &belay_ledger::Book<'_>, target: &Target<'_>) -> bool {
        let mut recorded = book.root().stops.iter();
        self.in_force_after(book.began()).iter().any(|stop| covers(&stop.scope, target))
            || (book.node().is_some() && recorded.any(|stop| covers(&stop.scope, target)))
    }

    pub fn stops(&self, target: &Target<'_>) -> bool {
        self.current().iter().any(|stop| covers(&stop.scope, target))
    }
}

fn read(folder: &Path) -> io::Result<Vec<Stop>> {
    let mut stops = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        let entry = entry?;
        let (name, file) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
        if !SPARES.contains(&name.as_str()) {
            let text = entry
                .file_type()
                .is_ok_and(|kind| kind.is_file())
                .then(|| std::fs::read(&file).ok())
                .flatten();
            let why = text.and_then(|text| serde_json::from_slice(&text).ok());
            let mut why: Why = why.unwrap_or_default();
            why.at = why.at.or_else(|| Timestamp::from_second(entry.metadata().ok()?.ctime()).ok());
            stops.push(Stop { scope: scope_of(&name), why, file });
        }
    }
    stops.sort_by_key(|stop| stop.why.at);
    Ok(stops)
}
