//! The ledger of one machine, in SQLite.

use std::cell::{Cell, RefCell};
use std::ffi::c_uint;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::{
    Connection, FileControl, MAIN_DB, OpenFlags, OptionalExtension, Params, ToSql, ffi, params,
    params_from_iter,
};

use super::{Begun, FORMAT, Hash, Position, Row, Scan, Store, Visit, known_format};
use crate::Lanes;
use crate::error::{LedgerError, Result};

/// Step `n` takes a ledger from format `n` to `n + 1`.
const MIGRATIONS: [&str; FORMAT as usize] = ["
    CREATE TABLE records (seq INTEGER PRIMARY KEY, notable INTEGER, hash BLOB NOT NULL,
                          body TEXT NOT NULL);
    CREATE INDEX notable_records ON records (seq) WHERE notable;
    CREATE TABLE documents (kind TEXT NOT NULL, key TEXT NOT NULL, seq INTEGER NOT NULL,
                            body TEXT NOT NULL, PRIMARY KEY (kind, key));
    CREATE INDEX recent_documents ON documents (kind, seq);
    CREATE TABLE contents (sha256 TEXT PRIMARY KEY, seq INTEGER NOT NULL, body TEXT NOT NULL);
"];

/// Records go in this many to a statement, which is quicker than a statement for each.
const ROWS_AT_ONCE: usize = 8;

/// With `OR FAIL` SQLite keeps no copy of the pages to undo the statement alone, which nothing asks.
fn insert_rows(count: usize) -> String {
    format!("INSERT OR FAIL INTO records VALUES {}", vec!["(?, ?, ?, ?)"; count].join(", "))
}

/// A record that has been appended, and is not in the table yet.
struct Unwritten {
    seq: u64,
    notable: Option<bool>,
    hash: Hash,
    body: String,
}

impl Unwritten {
    fn columns(&self) -> [&dyn ToSql; 4] {
        [&self.seq, &self.notable, &self.hash, &self.body]
    }
}

pub(crate) struct Sqlite {
    connection: Connection,
    unwritten: RefCell<Vec<Unwritten>>,
    /// The last record.
    last: Cell<u64>,
    /// SQLite's count of changes to the file, when this connection last committed.
    version: Cell<Option<c_uint>>,
}

impl Sqlite {
    /// Opens the database, which must exist as a file. Nothing here waits for a lock: callers
    /// retry on `Busy`, so that they can be cancelled meanwhile.
    pub fn open(path: &Path) -> Result<Self> {
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(path, flags)?;
        connection.busy_timeout(Duration::ZERO)?;
        connection.set_prepared_statement_cache_capacity(32);
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_DEFENSIVE, true)?;
        // Commits survive a process crash as they are. `Ledger::sync` makes them survive a
        // power cut, outside the write lock.
        connection.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
             PRAGMA wal_autocheckpoint = 4000; PRAGMA journal_size_limit = 67108864;
             PRAGMA secure_delete = FAST;",
        )?;
        let format =
            || known_format(connection.pragma_query_value(None, "user_version", |row| row.get(0))?);
        if format()? < FORMAT {
            connection.execute_batch("BEGIN IMMEDIATE")?;
            for step in MIGRATIONS.iter().skip(format()? as usize) {
                connection.execute_batch(step)?;
            }
            connection.pragma_update(None, "user_version", FORMAT)?;
            connection.execute_batch("COMMIT")?;
        }
        Ok(Self {
            connection,
            unwritten: RefCell::default(),
            last: Cell::new(0),
            version: Cell::new(None),
        })
    }

    fn execute(&self, sql: &str, params: impl Params) -> Result<usize> {
        Ok(self.connection.prepare_cached(sql)?.execute(params)?)
    }

    fn value<T: rusqlite::types::FromSql>(
        &self,
        sql: &str,
        params: impl Params,
    ) -> Result<Option<T>> {
        Ok(self.connection.prepare_cached(sql)?.query_row(params, |row| row.get(0)).optional()?)
    }

    fn write_records(&self) -> Result<()> {
        static ONE: LazyLock<String> = LazyLock::new(|| insert_rows(1));
        static MANY: LazyLock<String> = LazyLock::new(|| insert_rows(ROWS_AT_ONCE));
        let mut rows = self.unwritten.borrow_mut();
        let (sql, count) =
            if rows.len() == ROWS_AT_ONCE { (&MANY, ROWS_AT_ONCE) } else { (&ONE, 1) };
        for rows in rows.chunks(count) {
            self.execute(sql, params_from_iter(rows.iter().flat_map(Unwritten::columns)))?;
        }
        rows.clear();
        Ok(())
    }

    /// It covers other connections' changes once a transaction has taken its lock.
    fn data_version(&self) -> Result<c_uint> {
        let mut version = 0;
        self.connection.file_control(Some(MAIN_DB), FileControl::DataVersion(&mut version))?;
        Ok(version)
    }

    /// Copies what it can of the write-ahead log into the database, and waits for nobody.
    pub fn fold_log(&self) -> Result<()> {
        self.value::<i64>("PRAGMA wal_checkpoint(PASSIVE)", [])?;
        // SQLite leaves this to the checkpoint that ends the log, which a call has to wait for.
        self.sync_database()
    }

    #[expect(unsafe_code, reason = "closing a descriptor of our own would drop SQLite's locks")]
    fn sync_database(&self) -> Result<()> {
        let mut file: *mut ffi::sqlite3_file = std::ptr::null_mut();
        // SAFETY: the control stores a pointer to the connection's open file. That lives as long as
        // the connection, which no other thread can be using.
        let code = unsafe {
            let (database, out) = (self.connection.handle(), (&raw mut file).cast());
            ffi::sqlite3_file_control(
                database,
                MAIN_DB.as_ptr(),
                ffi::SQLITE_FCNTL_FILE_POINTER,
                out,
            );
            let sync = file.as_ref().and_then(|file| file.pMethods.as_ref()?.xSync);
            sync.map_or(ffi::SQLITE_MISUSE, |sync| sync(file, ffi::SQLITE_SYNC_NORMAL))
        };
        let failure = || rusqlite::Error::SqliteFailure(ffi::Error::new(code), None);
        Ok((code == ffi::SQLITE_OK).ok_or_else(failure)?)
    }

    /// Copies every document and content to another store.
    pub fn copy_state_to(&self, other: &dyn Store) -> Result<()> {
        let mut documents =
            self.connection.prepare("SELECT kind, key, seq, body FROM documents")?;
        for row in documents.query_map([], |row| <(String, String, u64, String)>::try_from(row))? {
            let (kind, key, seq, body) = row?;
            other.set_document(&kind, &key, seq, Some(&body))?;
        }
        let mut contents = self.connection.prepare("SELECT sha256, seq, body FROM contents")?;
        for row in contents.query_map([], |row| <(String, u64, String)>::try_from(row))? {
            let (sha256, seq, body) = row?;
            other.put_content(&sha256, seq, &body)?;
        }
        Ok(())
    }
}

impl Store for Sqlite {
    /// SQLite has one writer at a time, so every write is in all lanes.
    fn begin(&self, lanes: Option<&Lanes>, position: Option<&Position>) -> Result<Begun> {
        self.execute(if lanes.is_some() { "BEGIN IMMEDIATE" } else { "BEGIN" }, [])?;
        // A plain `BEGIN` takes no lock until this query.
        if self.version.take() != Some(self.data_version()?) || lanes.is_none() {
            self.last.set(self.value("SELECT max(seq) FROM records", [])?.flatten().unwrap_or(0));
        }
        let snapshot =
            || self.value("SELECT seq FROM documents WHERE kind = 'head' AND key = ''", []);
        let moved = match position {
            Some(position) if position.settled == self.last.get() => false,
            Some(position) => snapshot()?.unwrap_or(0) != position.snapshot,
            None => true,
        };
        Ok(Begun { moved, now: None })
    }

    fn catch_up(&self, position: &mut Position, visit: Visit<'_>) -> Result<u64> {
        let last = self.last.get();
        if position.settled < last {
            self.scan(Scan::forward(position.settled + 1..=last), &mut |row| {
                position.settled += 1;
                match row.seq == position.settled {
                    true => visit(row),
                    false => {
                        Err(LedgerError::Damaged(format!("record {} is missing", position.settled)))
                    }
                }
            })?;
        }
        if position.settled != last {
            return Err(LedgerError::Damaged(format!(
                "records {} to {} were cut off",
                last + 1,
                position.settled
            )));
        }
        Ok(last + 1)
    }

    fn append(&self, position: &mut Position, row: Row<'_>) -> Result<()> {
        let invalid = |error: &dyn std::error::Error| LedgerError::Database(error.to_string());
        self.unwritten.borrow_mut().push(Unwritten {
            seq: row.seq,
            notable: row.notable.then_some(true),
            hash: row.hash.try_into().map_err(|error| invalid(&error))?,
            body: str::from_utf8(row.body).map_err(|error| invalid(&error))?.to_owned(),
        });
        if self.unwritten.borrow().len() == ROWS_AT_ONCE {
            self.write_records()?;
        }
        position.settled = row.seq;
        self.last.set(row.seq);
        Ok(())
    }

    fn commit(&self) -> Result<()> {
        self.write_records()?;
        self.execute("COMMIT", [])?;
        self.version.set(self.data_version().ok());
        Ok(())
    }

    fn abandon(&self) {
        self.unwritten.borrow_mut().clear();
        if !self.connection.is_autocommit() {
            // If this fails too, so does the next `BEGIN`, and that is reported.
            let _ = self.execute("ROLLBACK", []);
        }
    }

    fn scan(&self, scan: Scan, visit: Visit<'_>) -> Result<()> {
        self.write_records()?;
        let sql = format!(
            "SELECT seq, notable IS TRUE, hash, body FROM records {} seq BETWEEN ? AND ? ORDER BY seq {}",
            if scan.notable_only {
                "INDEXED BY notable_records WHERE notable AND"
            } else {
                "WHERE"
            },
            if scan.newest_first { "DESC" } else { "ASC" },
        );
        let mut statement = self.connection.prepare_cached(&sql)?;
        let mut rows = statement.query([*scan.seqs.start(), *scan.seqs.end()])?;
        while let Some(row) = rows.next()? {
            // A column of the wrong type reads as empty, and then fails its hash.
            let bytes = |column| row.get_ref(column).map(|value| value.as_bytes().unwrap_or(&[]));
            if visit(Row {
                seq: row.get(0)?,
                node: "",
                notable: row.get(1)?,
                hash: bytes(2)?,
                body: bytes(3)?,
            })?
            .is_break()
            {
                break;
            }
        }
        Ok(())
    }

    fn document_text(&self, kind: &str, key: &str) -> Result<Option<String>> {
        self.value("SELECT body FROM documents WHERE kind = ? AND key = ?", [kind, key])
    }

    fn set_document(&self, kind: &str, key: &str, seq: u64, body: Option<&str>) -> Result<()> {
        let done = match body {
            Some(body) => self.execute(
                "INSERT OR REPLACE INTO documents VALUES (?, ?, ?, ?)",
                params![kind, key, seq, body],
            ),
            None => self.execute("DELETE FROM documents WHERE kind = ? AND key = ?", [kind, key]),
        };
        done.map(drop)
    }

    fn recent_keys(&self, kind: &str, from: u64, limit: i64) -> Result<Vec<String>> {
        let sql = "SELECT key FROM documents WHERE kind = ? AND seq >= ? ORDER BY seq DESC LIMIT ?";
        let mut statement = self.connection.prepare_cached(sql)?;
        let keys = statement.query_map(params![kind, from, limit], |row| row.get(0))?;
        Ok(keys.collect::<Result<_, _>>()?)
    }

    fn content(&self, sha256: &str) -> Result<Option<String>> {
        self.value("SELECT body FROM contents WHERE sha256 = ?", [sha256])
    }

    fn put_content(&self, sha256: &str, seq: u64, body: &str) -> Result<()> {
        let sql =
            "INSERT INTO contents VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET seq = excluded.seq";
        self.execute(sql, params![sha256, seq, body]).map(drop)
    }

    fn scan_contents(&self, visit: &mut dyn FnMut(&[u8], u64, &[u8])) -> Result<()> {
        let mut statement = self.connection.prepare("SELECT sha256, seq, body FROM contents")?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            let bytes = |column| row.get_ref(column).map(|value| value.as_bytes().unwrap_or(&[]));
            visit(bytes(0)?, row.get(1)?, bytes(2)?);
        }
        Ok(())
    }

    fn drop_contents_before(&self, seq: u64) -> Result<usize> {
        self.execute("DELETE FROM contents WHERE seq < ?", [seq])
    }
}
