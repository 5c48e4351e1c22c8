//! Running a plugin with a stage that is never committed, and a host that can send nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use belay_files::{Changes, CommitError, Halt, Mounts, Observer, Stage};
use belay_policy::Profile;
use belay_sandbox::{
    Admission, BudgetLeft, Call, Failure, Fate, Finished, Host, Level, NotAdmitted, Plugin, Replay,
    Request,
};
use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use crate::Tool;
use crate::screen::diff_lines;
use crate::supervisor::Core;
use crate::trust::tape::{Response, request_name};

/// A plugin that loops on requests or costs would otherwise fill the gate's memory.
const STEPS_LIMIT: usize = 10_000;
const REQUEST_BYTES_LIMIT: usize = 64 << 20;

/// Something that a call did besides changing files.
#[derive(Clone)]
pub(super) enum Step {
    Read { mount: usize, path: String, content: bool },
    Request(Box<Request>),
    Cost(String),
}

/// All that one run of a plugin did.
pub(super) struct Behaviour {
    pub outcome: Result<Value, Failure>,
    pub steps: Vec<Step>,
    /// For each path that it changed, the diff.
    pub changed: BTreeMap<String, String>,
    /// The mount and both names of all that it moved or linked.
    pub renamed: Vec<(usize, String, String)>,
    /// Covers the bytes that a diff leaves out.
    pub changes_digest: [u8; 32],
    /// The paths that it was refused.
    pub denied: BTreeSet<String>,
    /// It made a granted request that there was no response for.
    pub unanswered: bool,
    pub replay: Replay,
}

#[derive(Default)]
struct Notes {
    steps: Vec<Step>,
    renamed: Vec<(usize, String, String)>,
    request_bytes: usize,
    responses: Vec<Response>,
    unanswered: bool,
}

/// Plays the world's part. It admits no request, so it needs no HTTP client and has none.
struct StandIn {
    tool: Arc<str>,
    profile: Arc<Profile>,
    notes: Mutex<Notes>,
}

impl Notes {
    fn is_full(&self) -> bool {
        self.steps.len() >= STEPS_LIMIT || self.request_bytes > REQUEST_BYTES_LIMIT
    }
}

impl StandIn {
    fn note(&self, step: Step) -> Result<(), Halt> {
        let mut notes = self.notes.lock();
        if notes.is_full() {
            return Err(Halt);
        }
        if let Step::Request(request) = &step {
            notes.request_bytes += request.body.len();
        }
        notes.steps.push(step);
        Ok(())
    }
}

impl Observer for StandIn {
    fn reads(&self, mount: usize, path: &str, content: bool) -> Result<(), Halt> {
        self.note(Step::Read { mount, path: path.to_owned(), content })
    }

    fn watches_names(&self) -> bool {
        true
    }

    fn renames(&self, mount: usize, from: &str, to: &str) -> Result<(), Halt> {
        self.notes.lock().renamed.push((mount, from.to_owned(), to.to_owned()));
        Ok(())
    }

    fn bytes_read(&self, _: u64) -> Result<(), Halt> {
        Ok(())
    }
}

#[async_trait]
impl Host for StandIn {
    fn log(&self, _: Level, _: &str) {}

    fn progress(&self, _: u64, _: Option<u64>, _: Option<&str>) {}

    async fn report_cost(&self, amount: &str) -> Result<(), Halt> {
        self.note(Step::Cost(amount.to_owned()))
    }

    fn budget_left(&self) -> BudgetLeft {
        BudgetLeft::default()
    }

    fn recorded_response(&self, request: &Request) -> Option<http::Response<Bytes>> {
        self.note(Step::Request(Box::new(request.clone()))).ok()?;
        let (method, has_body) = (request.method.as_str(), !request.body.is_empty());
        self.profile.grant(&self.tool, method, &request.url, has_body).ok()?;
        let (mut notes, name) = (self.notes.lock(), request_name(request));
        let found =
            notes.responses.iter().position(|it| it.to.as_ref().is_none_or(|to| *to == name));
        notes.unanswered |= found.is_none();
        let Response { status, headers, body, .. } = notes.responses.remove(found?);
        let head = http::Response::builder().status(status);
        let head = headers.into_iter().fold(head, |head, (name, value)| head.header(name, value));
        head.body(body.into()).ok()
    }

    async fn admit(&self, _: &Request) -> Result<Admission, NotAdmitted> {
        Err(if self.notes.lock().is_full() { NotAdmitted::Halt } else { NotAdmitted::Denied })
    }

    fn received(&self, _: u64, _: u64) -> Result<(), Halt> {
        Ok(())
    }

    fn concluded(&self, _: u64, _: Fate) {}
}

/// The inputs of a call. Whatever code runs on them gets the tool's profile as it is now.
pub(super) struct Scene<'a> {
    pub core: &'a Core,
    pub tool: &'a Tool,
    pub args: &'a Value,
    pub mounts: Arc<Mounts>,
    pub responses: &'a [Response],
}

fn diffs(changes: &Changes) -> Result<BTreeMap<String, String>, CommitError> {
    let mut diffs = BTreeMap::new();
    for file in changes.diff()?.files {
        let host = std::path::Path::new(&file.mount).join(&file.path);
        let lines = diff_lines(&belay_files::Diff { files: vec![file] });
        diffs.insert(host, lines.into_iter().map(|line| line.text).collect::<Vec<_>>().join("\n"));
    }
    let diff = |it: &belay_files::ChangedPath| {
        (it.guest.clone(), diffs.get(&it.host).cloned().unwrap_or_else(|| format!("{:?}", it.kind)))
    };
    Ok(changes.paths().map(diff).collect())
}

impl Scene<'_> {
    /// `Err` says why this code could not be run on them.
    pub async fn play(&self, code: &Arc<Plugin>, replay: &Replay) -> Result<Behaviour, String> {
        let (tool, plugin) = (self.tool, &self.tool.plugin);
        let tools = code.tools(&plugin.name).into_iter().zip(code.functions());
        let found = tools.enumerate().find(|(_, (name, _))| **name == *tool.name);
        let (index, (_, function)) = found.ok_or("the plugin has no such tool")?;
        let arguments = function.decode(self.args.clone()).map_err(|error| error.to_string())?;
        let prepared = self.core.sandbox.prepare(code).await.map_err(|error| error.to_string())?;
        let world = Arc::new(StandIn {
            tool: tool.name.clone(),
            profile: plugin.profile.clone(),
            notes: Mutex::new(Notes { responses: self.responses.to_vec(), ..Notes::default() }),
        });
        let (journal, mounts) = (&self.core.journal, self.mounts.clone());
        let call = Call {
            prepared,
            function: index,
            arguments,
            grants: plugin.grants.clone(),
            limits: plugin.limits,
            stage: Stage::new(journal, mounts, plugin.stage_limits, tool.read_only, world.clone()),
            replay: Some(replay.clone()),
            host: world.clone(),
            cancel: CancellationToken::new(),
        };
        let Finished { result, stage, replay, .. } = self.core.sandbox.call(call).await;
        let denied = stage.denials().iter().map(|denial| denial.path.clone()).collect();
        // A call that fails commits nothing.
        let changes = if result.is_ok() { stage.finish() } else { Ok(Changes::default()) };
        let changes = changes.and_then(|changes| Ok((diffs(&changes)?, changes.digest()?)));
        let (changed, changes_digest) = changes.map_err(|error| error.to_string())?;
        let Notes { steps, renamed, unanswered, .. } = std::mem::take(&mut *world.notes.lock());
        Ok(Behaviour {
            outcome: result,
            steps,
            changed,
            renamed,
            changes_digest,
            denied,
            unanswered,
            replay,
        })
    }
}
