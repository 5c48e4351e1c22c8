//! The usual call, made without the tasks and channels of rmcp's service loop.
//!
//! This only recognises what is plainly valid. Anything else, and so every error, is left to rmcp.

use belay_supervisor::{Request, Supervisor};
use http::HeaderMap;
use http::header::{ACCEPT, CONTENT_TYPE};
use rmcp::model::{
    JsonRpcResponse, JsonRpcVersion2_0, ProtocolVersion, RequestMetaObject, ServerJsonRpcMessage,
    ServerResult,
};
use rmcp::transport::common::http_header::{
    HEADER_MCP_METHOD, HEADER_MCP_NAME, HEADER_MCP_PROTOCOL_VERSION, HEADER_SESSION_ID,
};

use super::call::{self, Reporter, Visit, Written};
use super::handler::REVISIONS;
use super::wire::Call;

const ACCEPTS: [&str; 2] =
    ["application/json, text/event-stream", "text/event-stream, application/json"];

/// Whether a call says of itself what its revision asks.
fn is_plain(call: &Call, revision: &ProtocolVersion) -> bool {
    let no_meta = RequestMetaObject::default();
    let meta = call.params.meta.as_ref().unwrap_or(&no_meta);
    match revision.has_initialize() {
        true => meta.protocol_version().is_none(),
        false => {
            meta.protocol_version().as_ref() == Some(revision)
                && meta.missing_required_keys(revision).is_empty()
        }
    }
}

/// The revision of a plain call whose headers are as the SDKs write them.
pub(super) fn over_http(headers: &HeaderMap, call: &Call) -> Option<&'static ProtocolVersion> {
    let is_single = |name: &str| headers.get_all(name).iter().nth(1).is_none();
    let is = |name: &str, value: &str| {
        headers.get(name).is_some_and(|it| it == value) && is_single(name)
    };
    let revision = REVISIONS.iter().find(|it| is(HEADER_MCP_PROTOCOL_VERSION, it.as_str()))?;
    let agrees = match revision.has_initialize() {
        true => !headers.contains_key(HEADER_MCP_METHOD),
        false => is(HEADER_MCP_METHOD, "tools/call") && is(HEADER_MCP_NAME, &call.params.name),
    };
    let is_usual = is(CONTENT_TYPE.as_str(), "application/json")
        && ACCEPTS.iter().any(|accept| is(ACCEPT.as_str(), accept))
        && is_single(HEADER_SESSION_ID);
    // Reports of progress need a stream of events for an answer.
    let is_quiet = call.progress_token().is_none();
    (agrees && is_usual && is_quiet && is_plain(call, revision)).then_some(revision)
}

/// The revision that a client on stdio speaks, once rmcp has accepted it.
#[derive(Default)]
pub(super) struct Agreed(Option<&'static ProtocolVersion>);

impl Agreed {
    /// A result with no handshake before it means a revision that has none.
    pub fn learn_from(&mut self, sent: &ServerJsonRpcMessage) {
        let ServerJsonRpcMessage::Response(response) = sent else { return };
        self.0 = match &response.result {
            ServerResult::InitializeResult(it) => {
                REVISIONS.iter().find(|known| **known == it.protocol_version)
            }
            ServerResult::EmptyResult(_) => self.0,
            _ => self.0.or(REVISIONS.iter().find(|it| !it.has_initialize())),
        };
    }

    /// The revision of a plain call.
    pub fn for_call(&self, call: &Call) -> Option<&'static ProtocolVersion> {
        self.0.filter(|revision| is_plain(call, revision))
    }
}

/// Dropping this, as a client's hanging up does, cancels the call.
pub(super) async fn answer(
    supervisor: &Supervisor,
    visit: &Visit,
    Call { id, mut params, received, .. }: Call,
    revision: &ProtocolVersion,
    progress: Option<Reporter>,
) -> JsonRpcResponse<Written> {
    let meta = params.meta.take().unwrap_or_default();
    let request =
        Request { progress, received: Some(received), ..call::request(params, &meta, visit) };
    let mut result = call::written(supervisor.call(&visit.caller, request).await);
    result.rest.result_type.take_if(|_| revision.has_initialize());
    JsonRpcResponse { jsonrpc: JsonRpcVersion2_0, id, result }
}
