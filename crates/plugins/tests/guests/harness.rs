//! Runs a guest with `/work` and `/out` to write in and `/docs` to read, and commits what it changed.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex};

use belay_files::{Halt, Journal, MountSpec, Mounts, Observer, Origin, Stage, StageLimits};
use belay_sandbox::{
    Admission, BudgetLeft, Call, Compiler, Failure, Fate, Grants, Host, HttpClient, Level, Limits,
    NotAdmitted, Options, Plugin, Request, Sandbox,
};
use serde_json::Value;
use tempfile::TempDir;
use tokio::runtime::Runtime;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
static SANDBOX: LazyLock<Sandbox> = LazyLock::new(|| {
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("guests-cache");
    Sandbox::new(Options { cache, compiler: Compiler::Here }).unwrap()
});
/// By address, so that each guest is compiled once.
static PLUGINS: LazyLock<Mutex<HashMap<usize, Arc<Plugin>>>> = LazyLock::new(Mutex::default);

pub struct Bed {
    plugin: Arc<Plugin>,
    folder: TempDir,
    journal: Arc<Journal>,
    /// Each folder that is granted, and whether it may be changed.
    pub mounts: Vec<(&'static str, bool)>,
    pub limits: Limits,
    pub grants: Grants,
    /// Requests are admitted only to URLs that start with one of these.
    pub origins: Vec<String>,
    pub last: Mutex<Seen>,
}

/// What the host saw of the last call.
#[derive(Clone, Default)]
pub struct Seen {
    pub bytes_read: u64,
    pub bytes_staged: u64,
    pub denials: Vec<String>,
    pub progress: Vec<u64>,
}

impl Bed {
    pub fn new(wasm: &'static [u8]) -> Self {
        let parse = || Arc::new(Plugin::parse(wasm.into()).unwrap());
        let plugin =
            PLUGINS.lock().unwrap().entry(wasm.as_ptr().addr()).or_insert_with(parse).clone();
        let folder = tempfile::tempdir().unwrap();
        let mounts = vec![("work", true), ("docs", false), ("out", true)];
        for (name, _) in &mounts {
            fs::create_dir(folder.path().join(name)).unwrap();
        }
        let journal = Journal::open(&folder.path().join("journal"), Default::default()).unwrap();
        Self {
            plugin,
            folder,
            journal: Arc::new(journal),
            mounts,
            limits: Limits::default(),
            grants: Grants::default(),
            origins: Vec::new(),
            last: Mutex::default(),
        }
    }

    /// On the host, from the folder that is mounted at `/work`.
    pub fn path(&self, relative: &str) -> PathBuf {
        self.folder.path().join("work").join(relative)
    }

    pub fn put(&self, relative: &str, content: impl AsRef<[u8]>) {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    pub fn get(&self, relative: &str) -> Vec<u8> {
        fs::read(self.path(relative)).unwrap()
    }

    pub fn seen(&self) -> Seen {
        self.last.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn text(&self, function: &str, arguments: Value) -> String {
        self.call(function, arguments).unwrap().as_str().unwrap().into()
    }

    /// Asserts that the call returns an error that holds `words`.
    #[track_caller]
    pub fn fails(&self, function: &str, arguments: Value, words: &str) {
        match self.call(function, arguments) {
            Err(Failure::ToolError(Value::String(error))) => {
                assert!(error.contains(words), "{error}")
            }
            other => panic!("expected an error with {words:?}, but got {other:?}"),
        }
    }

    pub fn call(&self, function: &str, arguments: Value) -> Result<Value, Failure> {
        let mounts = self.mounts.iter().map(|&(name, writable)| MountSpec {
            host: self.folder.path().join(name),
            guest: format!("/{name}"),
            writable,
            ..MountSpec::default()
        });
        let mounts = Arc::new(Mounts::open(&Vec::from_iter(mounts), &[]).unwrap());
        let witness = Arc::new(Witness { origins: self.origins.clone(), seen: Mutex::default() });
        let limits = StageLimits { bytes: 256 << 20, files: 20_000, handles: 64 };
        let index = self.plugin.find(function).unwrap();
        let finished = RUNTIME.block_on(async {
            let call = Call {
                prepared: SANDBOX.prepare(&self.plugin).await.unwrap(),
                function: index,
                arguments: self.plugin.functions().get(index).unwrap().decode(arguments).unwrap(),
                grants: Arc::new(self.grants.clone()),
                limits: self.limits,
                stage: Stage::new(&self.journal, mounts, limits, false, witness.clone()),
                replay: None,
                host: witness.clone(),
                cancel: Default::default(),
            };
            SANDBOX.call(call).await
        });
        let denials = finished.stage.denials().iter().map(|denial| denial.path.clone()).collect();
        *self.last.lock().unwrap() = Seen { denials, ..witness.seen.lock().unwrap().clone() };

        let mut result = finished.result?;
        let changes = finished.stage.finish().unwrap();
        self.last.lock().unwrap().bytes_staged = changes.bytes_written();
        if !changes.is_empty() {
            let mut lock = self.journal.try_lock().unwrap().unwrap();
            let checked = lock.check(&changes).unwrap();
            lock.commit(checked, &Origin::default()).unwrap();
        }
        Ok(result.get_mut("result").unwrap().take())
    }
}

struct Witness {
    origins: Vec<String>,
    seen: Mutex<Seen>,
}

impl Observer for Witness {
    fn reads(&self, _: usize, _: &str, _: bool) -> Result<(), Halt> {
        Ok(())
    }

    fn bytes_read(&self, count: u64) -> Result<(), Halt> {
        self.seen.lock().unwrap().bytes_read += count;
        Ok(())
    }
}

#[async_trait::async_trait]
impl Host for Witness {
    fn log(&self, _: Level, _: &str) {}

    fn progress(&self, done: u64, _: Option<u64>, _: Option<&str>) {
        self.seen.lock().unwrap().progress.push(done);
    }

    async fn report_cost(&self, _: &str) -> Result<(), Halt> {
        Ok(())
    }

    fn budget_left(&self) -> BudgetLeft {
        BudgetLeft::default()
    }

    async fn admit(&self, request: &Request) -> Result<Admission, NotAdmitted> {
        if !self.origins.iter().any(|origin| request.url.starts_with(&format!("{origin}/"))) {
            return Err(NotAdmitted::Denied);
        }
        Ok(Admission {
            ticket: 0,
            client: Arc::new(HttpClient::new(Default::default()).unwrap()),
            url: request.url.parse().unwrap(),
            headers: Vec::new(),
            scrub: Vec::new(),
            private_addresses: true,
            response_limit: 128 << 20,
        })
    }

    fn received(&self, _: u64, _: u64) -> Result<(), Halt> {
        Ok(())
    }

    fn concluded(&self, _: u64, _: Fate) {}
}

/// Serves `app` on loopback until the tests end, and returns its origin.
pub fn serve(app: axum::Router) -> String {
    let listener = RUNTIME.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let origin = format!("http://{}", listener.local_addr().unwrap());
    RUNTIME.spawn(axum::serve(listener, app).into_future());
    origin
}

pub fn utf16(text: &str) -> Vec<u8> {
    "\u{feff}".encode_utf16().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect()
}

/// The same few cases on every run.
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        failure_persistence: None,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..Default::default()
    }
}
