//! Files as people save them. All of this crate's file access is here.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use crate::error::{ConfigError, Place, Result};

/// Every call loads the config, so a huge file would slow them all.
pub const LARGEST_FILE: u64 = 4 << 20;

/// The text of one file, with no BOM and with LF line ends.
pub(crate) struct Source {
    pub path: PathBuf,
    /// Where its relative paths start.
    pub folder: PathBuf,
    pub text: Arc<str>,
    line_ends: Vec<usize>,
}

impl Source {
    pub fn new(path: PathBuf, folder: PathBuf, text: &str) -> Arc<Self> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let line_ends = text.match_indices('\n').map(|(at, _)| at).collect();
        Arc::new(Self { path, folder, text: text.into(), line_ends })
    }

    pub fn read(given: &Path) -> Result<Arc<Self>> {
        let fail = |error| unreadable(given, &error);
        // Asked before opening, since opening a FIFO would wait for a writer.
        if !std::fs::metadata(given).map_err(fail)?.is_file() {
            return Err(ConfigError::in_file(
                given,
                "this is not a file",
                "give the path of a .toml file",
            ));
        }
        let mut bytes = Vec::new();
        File::open(given)
            .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes))
            .map_err(fail)?;
        check_size(given, bytes.len())?;
        let folder = real_folder(given.parent().unwrap_or(given))?;
        let path = folder.join(given.file_name().unwrap_or_default());

        const FIX: &str = "save the file as UTF-8";
        if matches!(bytes.as_slice(), [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, ..] | [_, 0, ..]) {
            return Err(ConfigError::in_file(&path, "the file is saved as UTF-16", FIX));
        }
        let source = Self::new(path, folder, &String::from_utf8_lossy(&bytes));
        if str::from_utf8(&bytes).is_err() {
            let at = source.text.find(char::REPLACEMENT_CHARACTER).unwrap_or_default();
            let place = Place { source, span: at..at + char::REPLACEMENT_CHARACTER.len_utf8() };
            return Err(
                place.error("this character is not UTF-8; the file may be saved as Latin-1", FIX)
            );
        }
        Ok(source)
    }

    pub fn line_at(&self, offset: usize) -> usize {
        self.line_ends.partition_point(|end| *end < offset) + 1
    }
}

/// Reads a file, pipe or device, and fails if it holds more than `limit`, a whole number of MiB.
pub fn read_at_most(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    if file.metadata()?.len() > limit
        || file.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit
    {
        let problem = format!("the file is larger than {} MiB", limit >> 20);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, problem));
    }
    Ok(bytes)
}

pub(crate) fn check_size(file: &Path, bytes: usize) -> Result<()> {
    if bytes as u64 > LARGEST_FILE {
        let message = format!("the file is larger than {} MiB", LARGEST_FILE >> 20);
        return Err(ConfigError::in_file(
            file,
            message,
            "check that this is the right file, or shorten it",
        ));
    }
    Ok(())
}

fn unreadable(path: &Path, error: &io::Error) -> ConfigError {
    if error.kind() == io::ErrorKind::NotFound {
        ConfigError::in_file(path, "there is no such file or folder", "check the path")
    } else {
        ConfigError::in_file(
            path,
            format!("cannot read it: {error}"),
            "check the path and its permissions",
        )
    }
}

/// A folder's absolute path with no links, so that `..` from it means what the system means.
pub(crate) fn real_folder(folder: &Path) -> Result<PathBuf> {
    let folder = if folder.is_empty() { Path::new(".") } else { folder };
    folder.canonicalize().map_err(|error| unreadable(folder, &error))
}

/// `path` from `folder`, or from the home folder after `~`, with no `.` or `..` left.
pub(crate) fn resolve(folder: &Path, path: &Path) -> PathBuf {
    let at_home =
        path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    let mut resolved = PathBuf::new();
    for component in at_home.unwrap_or_else(|| folder.join(path)).components() {
        match component {
            Component::ParentDir => drop(resolved.pop()),
            Component::CurDir => {}
            other => resolved.push(other),
        }
    }
    resolved
}
