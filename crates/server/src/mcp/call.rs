//! One `tools/call`, from its request to its result.

use std::sync::Arc;

use belay_supervisor::ledger::Trace;
use belay_supervisor::text::visible;
use belay_supervisor::{
    Caller, CancellationToken, Outcome, Progress, Refusal, Reply, Request, Supervisor,
};
use parking_lot::Mutex;
use rmcp::RoleServer;
use rmcp::model::{
    CallToolRequestParams, CallToolResult, ContentBlock, ProgressNotificationParam, ProgressToken,
    RequestMetaObject,
};
use rmcp::service::RequestContext;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::sync::mpsc;

/// The key in `_meta` under which an agent says why it makes a call.
const REASON: &str = "belay/reason";

/// Progress that comes faster than the client takes it is dropped, past this many reports.
const PROGRESS_BACKLOG: usize = 16;

pub(super) type Reporter = Arc<dyn Fn(Progress) + Send + Sync>;

/// Who makes a request, and what ends it.
#[derive(Clone)]
pub(super) struct Visit {
    pub caller: Arc<Caller>,
    pub cancel: CancellationToken,
    /// The transport's own trace, for a call that names none.
    pub trace: Option<Trace>,
}

pub(super) fn request(
    params: CallToolRequestParams,
    meta: &RequestMetaObject,
    visit: &Visit,
) -> Request {
    Request {
        trace: meta.get_traceparent().and_then(Trace::from_traceparent).or(visit.trace),
        reason: meta.get(REASON).and_then(Value::as_str).map(str::to_owned),
        cancel: visit.cancel.clone(),
        tool: params.name.into_owned(),
        args: Value::Object(params.arguments.unwrap_or_default()),
        hold: None,
        received: None,
        progress: None,
    }
}

/// Turns a plugin's reports into notes for the client.
pub(super) fn reporter(
    token: ProgressToken,
    send: impl Fn(ProgressNotificationParam) + Send + Sync + 'static,
) -> Reporter {
    let reached = Mutex::new(None);
    Arc::new(move |report| {
        let mut reached = reached.lock();
        // The protocol demands that progress rises, whatever a plugin says.
        if Some(report.done) > *reached {
            *reached = Some(report.done);
            let mut note = ProgressNotificationParam::new(token.clone(), report.done as f64);
            note.total = report.total.map(|total| total as f64);
            note.message = report.message.map(|message| visible(&message).into_owned());
            send(note);
        }
    })
}

/// Makes the call, and passes its progress on if the client asked for that.
pub(super) async fn make(
    supervisor: &Supervisor,
    caller: &Arc<Caller>,
    request: Request,
    context: &RequestContext<RoleServer>,
) -> Outcome {
    match context.meta.get_progress_token() {
        None => supervisor.call(caller, request).await,
        Some(token) => Box::pin(make_reporting(supervisor, caller, request, token, context)).await,
    }
}

async fn make_reporting(
    supervisor: &Supervisor,
    caller: &Arc<Caller>,
    mut request: Request,
    token: ProgressToken,
    context: &RequestContext<RoleServer>,
) -> Outcome {
    let (sender, mut reports) = mpsc::channel(PROGRESS_BACKLOG);
    request.progress = Some(reporter(token, move |note| drop(sender.try_send(note))));
    let (finish, mut finished) = tokio::sync::oneshot::channel::<()>();
    let calling = async {
        let _finish = finish;
        supervisor.call(caller, request).await
    };
    let reporting = async {
        loop {
            let note = tokio::select! {
                biased;
                Some(note) = reports.recv() => note,
                _ = &mut finished => return,
            };
            let _ = context.ct.run_until_cancelled(context.peer.notify_progress(note)).await;
        }
    };
    tokio::join!(calling, reporting).0
}

/// A result whose structured content is written already, and so is copied and not escaped again.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Written {
    #[serde(flatten)]
    pub rest: CallToolResult,
    #[serde(skip_serializing_if = "Option::is_none")]
    structured_content: Option<Box<RawValue>>,
}

fn unstructured(reply: &Reply) -> CallToolResult {
    let texts = std::iter::once(reply.text.get()).chain(reply.note.as_deref());
    CallToolResult::success(texts.map(ContentBlock::text).collect())
}

pub(super) fn written(outcome: Outcome) -> Written {
    match outcome {
        Ok(reply) => Written { rest: unstructured(&reply), structured_content: Some(reply.text) },
        Err(refusal) => Written { rest: refused(&refusal), structured_content: None },
    }
}

/// As rmcp takes it.
pub(super) fn result(outcome: Outcome) -> CallToolResult {
    match outcome {
        Ok(reply) => {
            let mut result = unstructured(&reply);
            result.structured_content = Some(reply.result);
            result
        }
        Err(refusal) => refused(&refusal),
    }
}

/// A refusal has no structured content, because clients hold that to the tool's output schema.
pub(super) fn refused(refusal: &Refusal) -> CallToolResult {
    CallToolResult::error(vec![ContentBlock::text(json!(refusal).to_string())])
}
