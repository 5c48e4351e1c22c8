//! The life of a call. Every interface enters here.

mod admit;
mod commit;
mod decide;
mod flight;
mod hold;
mod job;
mod observe;
mod run;
mod send;
mod settle;

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use belay_files::Diff;
use belay_ledger::Trace;
pub(crate) use hold::{BASIS_CHANGED, POLL};
pub use hold::{Shown, ShownRequest};
pub(crate) use job::Role;
use job::{Attempt, Job};
pub(crate) use send::credentials;
use serde_json::Value;
use serde_json::value::RawValue;
use tokio_util::sync::CancellationToken;

use crate::supervisor::Core;
use crate::{Caller, Refusal};

/// How far a call has come, as its plugin tells it. The message is the plugin's, and untrusted.
#[derive(Debug, Clone)]
pub struct Progress {
    pub done: u64,
    pub total: Option<u64>,
    pub message: Option<String>,
}

/// One call, as the model asks for it.
#[derive(Clone, Default)]
pub struct Request {
    pub tool: String,
    pub args: Value,
    pub trace: Option<Trace>,
    /// Why the agent says that it makes the call. Approvers see it as a claim.
    pub reason: Option<String>,
    /// How long to wait for an approval, in place of the agent's `hold`.
    pub hold: Option<Duration>,
    /// When a server read it. The call then obeys every change to the config made before that,
    /// in place of every one made before it starts.
    pub received: Option<Instant>,
    pub cancel: CancellationToken,
    pub progress: Option<Arc<dyn Fn(Progress) + Send + Sync>>,
}

impl Request {
    pub fn new(tool: impl Into<String>, args: Value) -> Self {
        Self { tool: tool.into(), args, ..Self::default() }
    }
}

/// A call that succeeded.
#[derive(Debug, Clone)]
pub struct Reply {
    /// The id of its record.
    pub call: Arc<str>,
    pub run: Arc<str>,
    /// `{"result": ...}`.
    pub result: Value,
    /// The same as JSON text, which its record needed already.
    pub text: Box<RawValue>,
    /// Something more that the agent must be told: that a person edited its arguments, or that its
    /// file changes wait for a merge.
    pub note: Option<String>,
    pub files_changed: u64,
    /// Those changes wait for a merge.
    pub unmerged: bool,
    /// What a dry run would have done.
    pub preview: Option<Diff>,
}

pub type Outcome = Result<Reply, Refusal>;

/// How one attempt at a call ends.
enum Step {
    Done(Outcome),
    /// A person must decide; the refusal names the approval.
    Held(Refusal),
    /// A person approved the call with other arguments.
    Edited {
        approval: String,
        args: Value,
    },
}

/// decode -> decide -> reserve -> run -> decide again -> journal -> commit -> settle -> watch
async fn attempt(attempt: Attempt) -> Step {
    let job = Job::decode(attempt).await;
    let flight = match admit::admit(job).await {
        Ok(flight) => flight,
        Err(step) => return step,
    };
    let conclusion = run::run_and_commit(&flight).await;
    settle::settle(flight, conclusion).await
}

/// Makes attempts until one is not held, or the caller has waited long enough for a person.
async fn see_through(
    core: Arc<Core>,
    caller: Arc<Caller>,
    role: Role,
    mut request: Request,
) -> Outcome {
    let started = Instant::now();
    let mut awaited = role.approval().map(str::to_owned);
    let (given, mut edited) = (Arc::new(std::mem::take(&mut request.args)), None);
    request.trace.get_or_insert_with(Trace::random);
    loop {
        let next = Attempt {
            core: core.clone(),
            caller: caller.clone(),
            role: role.clone(),
            request: request.clone(),
            awaited: awaited.take(),
            edited: edited.is_some(),
            args: edited.take().map_or_else(|| given.clone(), Arc::new),
        };
        request.received = None;
        match attempt(next).await {
            Step::Done(outcome) => return outcome,
            Step::Edited { approval, args } => (awaited, edited) = (Some(approval), Some(args)),
            Step::Held(refusal) => {
                Box::pin(hold::wait(&core, &caller, &request, started, &refusal)).await.map_err(
                    |mut ended| {
                        ended.call.clone_from(&refusal.call);
                        ended
                    },
                )?;
                awaited = refusal.approval;
            }
        }
    }
}

/// A call whose caller may go away. If it does, the call is cancelled and finishes on its own, so
/// that its reservation is always settled.
struct Owned {
    future: Option<Pin<Box<dyn Future<Output = Outcome> + Send>>>,
    cancel: CancellationToken,
}

impl Drop for Owned {
    fn drop(&mut self) {
        if let (Some(future), Ok(runtime)) =
            (self.future.take(), tokio::runtime::Handle::try_current())
        {
            self.cancel.cancel();
            runtime.spawn(future);
        }
    }
}

pub(crate) async fn call(
    core: Arc<Core>,
    caller: Arc<Caller>,
    role: Role,
    mut request: Request,
) -> Outcome {
    let cancel = request.cancel.child_token();
    request.cancel = cancel.clone();
    let mut owned = Owned { future: None, cancel };
    let outcome = owned.future.insert(Box::pin(see_through(core, caller, role, request))).await;
    owned.future = None;
    outcome
}
