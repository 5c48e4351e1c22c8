//! Finds the mount that holds a path, and words what the host answers there.

use wasip2::filesystem::preopens::get_directories;
use wasip2::filesystem::types::{
    Descriptor, DescriptorFlags, DescriptorType, DirectoryEntry, ErrorCode, OpenFlags, PathFlags,
};

/// The error is the cause and its fix; the caller adds the path.
pub type Outcome<T> = Result<T, String>;

/// Most files fit in the first read, and a small request keeps the host's buffer small.
const FIRST_READ: u64 = 16 << 10;
const LATER_READ: u64 = 256 << 10;

pub struct Mounts(Vec<(Descriptor, String)>);

pub struct Place<'a> {
    pub mounts: &'a Mounts,
    pub mount: &'a Descriptor,
    /// The path as the caller wrote it.
    pub given: &'a str,
    /// The path from the mount, which is "." for the mount itself.
    pub inside: String,
    /// Whether it fell to the last preopen, "/", with which belay sees and refuses strays.
    outside: bool,
}

impl Mounts {
    pub fn granted() -> Self {
        Self(get_directories())
    }

    pub fn locate<'a>(&'a self, given: &'a str) -> Outcome<Place<'a>> {
        if given.is_empty() || given.contains('\0') {
            return Err("the path is empty or holds a NUL character".into());
        }
        if given == "~" || given.starts_with("~/") {
            return Err(format!("\"~\" is not expanded. {}", self.describe()));
        }
        let start = match self.0.first() {
            Some((_, name)) if !given.starts_with('/') => name,
            _ => "",
        };
        let mut parts = Vec::new();
        for part in components(start).chain(components(given)) {
            match part {
                ".." => drop(parts.pop()),
                _ => parts.push(part),
            }
        }
        let (index, mount, rest) = (self.0.iter().enumerate())
            .filter_map(|(index, (mount, name))| {
                let mut rest = parts.iter();
                let holds = components(name).all(|part| rest.next() == Some(&part));
                holds.then_some((index, mount, rest.as_slice()))
            })
            .min_by_key(|(_, _, rest)| rest.len())
            .ok_or_else(|| self.outside())?;
        Ok(Place {
            mounts: self,
            mount,
            given,
            inside: if rest.is_empty() { ".".into() } else { rest.join("/") },
            outside: index >= self.real().len(),
        })
    }

    fn real(&self) -> &[(Descriptor, String)] {
        match self.0.split_last() {
            Some(((_, name), others)) if name == "/" => others,
            _ => &self.0,
        }
    }

    fn describe(&self) -> String {
        let names: Vec<&str> = self.real().iter().map(|(_, name)| name.as_str()).collect();
        match names.first() {
            None => "No folder is granted.".into(),
            Some(first) => {
                format!("Granted: {}. Relative paths start at {first}.", names.join(", "))
            }
        }
    }

    fn outside(&self) -> String {
        format!("not permitted, as it is outside the granted folders. {}", self.describe())
    }
}

fn components(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter(|part| !matches!(*part, "" | "."))
}

impl Place<'_> {
    pub fn open(&self, how: OpenFlags, access: DescriptorFlags) -> Result<Descriptor, ErrorCode> {
        self.mount.open_at(PathFlags::SYMLINK_FOLLOW, &self.inside, how, access)
    }

    /// What is here, without following a link.
    pub fn kind(&self) -> Result<DescriptorType, ErrorCode> {
        Ok(self.mount.stat_at(PathFlags::empty(), &self.inside)?.type_)
    }

    pub fn explain(&self, code: ErrorCode) -> String {
        use ErrorCode::*;
        match code {
            Access | NotPermitted | ReadOnly if self.outside => return self.mounts.outside(),
            Access | NotPermitted => {
                return format!(
                    "not permitted, as it is protected, read-only, or a link out of its folder. {}",
                    self.mounts.describe()
                );
            }
            ReadOnly => {
                return format!(
                    "not permitted, as its folder is granted for reading only. {}",
                    self.mounts.describe()
                );
            }
            NoEntry => "no such file or folder. List its parent folder to see what is there.",
            // A folder opens for reading, and only the read fails.
            IsDirectory | BadDescriptor => "it is a folder. Name a file, or use list-directory.",
            NotDirectory => "a file is in the path where a folder is needed.",
            Exist => "something else is there already. Delete it first, or choose another path.",
            Busy => "it is a granted folder, or holds one, so it must stay where it is.",
            NotEmpty => "the folder is not empty.",
            Loop => "its links lead in a circle.",
            NameTooLong => "the name is too long. Choose a shorter one.",
            InsufficientSpace | Quota | FileTooLarge => "there is no room left for it.",
            other => return format!("the host answered \"{}\".", other.name()),
        }
        .into()
    }
}

/// A folder's entries, sorted by name.
pub fn entries(folder: &Descriptor) -> Result<Vec<DirectoryEntry>, ErrorCode> {
    let stream = folder.read_directory()?;
    let mut entries = Vec::new();
    loop {
        match stream.read_directory_entry() {
            Ok(Some(entry)) => entries.push(entry),
            Ok(None) => break,
            // WASI cannot spell a name that is not UTF-8, and one must not hide the rest.
            Err(ErrorCode::IllegalByteSequence) => {}
            Err(code) => return Err(code),
        }
    }
    entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    Ok(entries)
}

/// A file's bytes from `offset` on, in pieces that are never empty.
pub fn pieces(
    file: &Descriptor,
    mut offset: u64,
) -> impl Iterator<Item = Result<Vec<u8>, ErrorCode>> {
    let (mut length, mut ended) = (FIRST_READ, false);
    std::iter::from_fn(move || {
        if ended {
            return None;
        }
        let read = file.read(length, offset);
        ended = read.as_ref().map_or(true, |(_, end)| *end);
        if let Ok((piece, _)) = &read {
            offset += piece.len() as u64;
            if piece.len() as u64 == length {
                length = LATER_READ;
            }
        }
        read.map(|(piece, _)| Some(piece).filter(|piece| !piece.is_empty())).transpose()
    })
}

pub fn write_at(file: &Descriptor, mut bytes: &[u8], mut offset: u64) -> Result<(), ErrorCode> {
    // Bounded, so that the host never copies a huge argument at once.
    while let Some(piece) = bytes.chunks(1 << 20).next() {
        let written = file.write(piece, offset)?;
        bytes = bytes.get(written as usize..).filter(|_| written > 0).ok_or(ErrorCode::Io)?;
        offset += written;
    }
    Ok(())
}
