//! Turns a client's bytes into messages, within limits.

use std::sync::Arc;
use std::time::Instant;

use belay_supervisor::Refusal;
use belay_supervisor::ledger::Code;
use belay_supervisor::sandbox::screen;
use rmcp::ErrorData;
use rmcp::model::{
    CallToolRequest, CallToolRequestMethod, CallToolRequestParams, ClientJsonRpcMessage,
    ClientRequest, JsonRpcVersion2_0, ProgressToken, RequestId, ServerJsonRpcMessage, ServerResult,
};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::call;

/// The largest message that is read.
pub(super) const MESSAGE_LIMIT: usize = 16 << 20;

/// The most calls that a client may have in flight.
const PLACES: u32 = 4096;

/// A large call takes a place for each of this many bytes, which bounds the arguments in flight.
const BYTES_A_PLACE: usize = 64 << 10;

/// What is sent back in place of a message that goes no further.
pub(super) type Rejection = Box<ServerJsonRpcMessage>;

/// A call, read in one pass. rmcp's own parser buffers the arguments and tries each kind of request.
#[derive(Deserialize)]
pub(super) struct Call {
    #[serde(rename = "jsonrpc")]
    _version: JsonRpcVersion2_0,
    #[serde(rename = "method")]
    _method: CallToolRequestMethod,
    pub id: RequestId,
    pub params: CallToolRequestParams,
    #[serde(skip, default = "Instant::now")]
    pub received: Instant,
}

impl Call {
    pub fn read(bytes: &[u8]) -> Option<Self> {
        // serde would also take the fields from an array.
        serde_json::from_slice(bytes).ok().filter(|_| bytes.trim_ascii_start().starts_with(b"{"))
    }

    pub fn progress_token(&self) -> Option<ProgressToken> {
        self.params.meta.as_ref()?.get_progress_token()
    }
}

/// As much of a faulty message as its error needs.
#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(borrow)]
    id: &'a RawValue,
    method: Option<IgnoredAny>,
}

fn request_id(bytes: &[u8]) -> Option<RequestId> {
    let Envelope { id, method } = serde_json::from_slice(bytes).ok()?;
    // rmcp would build all of an array or object before it saw that this is no id.
    let id = method.and(Some(id.get())).filter(|id| !id.starts_with(['[', '{']))?;
    serde_json::from_str(id).ok()
}

/// Comes before any parser.
pub(super) fn check(bytes: &[u8]) -> Result<(), Rejection> {
    screen(bytes).map(drop).map_err(|bad| {
        let error = ErrorData::invalid_request(bad.to_string(), None);
        Box::new(ServerJsonRpcMessage::error(error, request_id(bytes)))
    })
}

impl From<Call> for ClientJsonRpcMessage {
    fn from(Call { id, mut params, .. }: Call) -> Self {
        let meta = params.meta.take();
        let mut request = CallToolRequest::new(params);
        request.extensions.insert(meta.unwrap_or_default());
        Self::request(ClientRequest::CallToolRequest(request), id)
    }
}

/// Reads what [`Call::read`] does not.
pub(super) fn decode(bytes: &[u8]) -> Result<ClientJsonRpcMessage, Rejection> {
    serde_json::from_slice(bytes).map_err(|cause| {
        let error = match cause.is_data() {
            true => ErrorData::invalid_request(
                format!("this is not one JSON-RPC 2.0 message: {cause}"),
                None,
            ),
            false => ErrorData::parse_error(format!("this is not valid JSON: {cause}"), None),
        };
        Box::new(ServerJsonRpcMessage::error(error, request_id(bytes)))
    })
}

pub(super) fn too_large() -> Rejection {
    let problem =
        format!("a message may be at most {} MiB; send less at a time", MESSAGE_LIMIT >> 20);
    Box::new(ServerJsonRpcMessage::error(ErrorData::invalid_request(problem, None), None))
}

/// Bounds a client's calls in flight.
#[derive(Clone)]
pub(super) struct Room(Arc<Semaphore>);

impl Room {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(PLACES as usize)))
    }

    /// Gives a call its places, which it must keep until it has settled.
    pub fn admit(&self, id: &RequestId, size: usize) -> Result<OwnedSemaphorePermit, Rejection> {
        let places = u32::try_from(size.div_ceil(BYTES_A_PLACE)).unwrap_or(u32::MAX);
        self.0.clone().try_acquire_many_owned(places).map_err(|_| {
            let problem = "Too many calls are in flight. Wait for some to end, then call again.";
            let refusal =
                Refusal { retry_after: Some(1), ..Refusal::new(Code::RateLimited, problem) };
            let result = ServerResult::CallToolResult(call::refused(&refusal));
            Box::new(ServerJsonRpcMessage::response(result, id.clone()))
        })
    }

    pub fn taken(&self) -> usize {
        PLACES as usize - self.0.available_permits()
    }

    /// Waits until every call has settled.
    pub async fn emptied(&self) {
        drop(self.0.acquire_many(PLACES).await);
    }
}
