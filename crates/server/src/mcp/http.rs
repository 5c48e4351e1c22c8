//! Streamable HTTP, for callers that someone else has authenticated.
//!
//! Nothing is kept for a session. Its id only tells apart the request ids of clients that share a
//! token, so memory follows the requests in flight, and a client outlives a restart of the server.

use std::borrow::Cow;
use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, post};
use belay_supervisor::{Caller, CancellationToken, Supervisor};
use futures::StreamExt;
use http::request::Parts;
use http::{HeaderName, HeaderValue, StatusCode};
use rmcp::ErrorData;
use rmcp::model::{
    ProtocolVersion, RequestId, ServerJsonRpcMessage, ServerNotification,
    ToolListChangedNotification,
};
use rmcp::transport::common::server_side_http::session_id;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use serde::Deserialize;

use super::call::Visit;
use super::cancel::Calls;
use super::direct;
use super::handler::Handler;
use super::tools::Catalogue;
use super::wire::{self, Call, MESSAGE_LIMIT};

const SESSION: HeaderName = HeaderName::from_static("mcp-session-id");
const REVISION: HeaderName = HeaderName::from_static("mcp-protocol-version");

/// The service to mount at `/mcp`. It checks no credential, Host or Origin: put that in front of it.
///
/// Each request must carry an `Arc<Caller>` in its extensions, the same one for all requests of a
/// token, and is refused otherwise. A [`CancellationToken`] there ends the request's call or
/// stream, and a `Trace` is recorded with a call that names none.
pub fn http_service<S: Clone + Send + Sync + 'static>(supervisor: Supervisor) -> MethodRouter<S> {
    let catalogue = Catalogue::new(supervisor, CancellationToken::new());
    let handler = Handler::remote(catalogue.clone());
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes(MESSAGE_LIMIT)
        .disable_allowed_hosts();
    let protocol = StreamableHttpService::new(move || Ok(handler.clone()), Arc::default(), config);
    let endpoint = Endpoint { catalogue, protocol, calls: Calls::new() };
    post(message).get(changes).with_state(Arc::new(endpoint))
}

struct Endpoint {
    catalogue: Arc<Catalogue>,
    protocol: StreamableHttpService<Handler, NeverSessionManager>,
    calls: Arc<Calls<CallKey>>,
}

fn visit(head: &Parts) -> Option<Visit> {
    let cancel = head.extensions.get().map(CancellationToken::child_token).unwrap_or_default();
    let caller = head.extensions.get::<Arc<Caller>>()?.clone();
    let trace = head.extensions.get().copied();
    (!cancel.is_cancelled()).then_some(Visit { caller, cancel, trace })
}

/// Names a call in flight.
#[derive(Clone, PartialEq, Eq, Hash)]
struct CallKey {
    /// The address of the token's caller, since two tokens can have the same agent and run. It is
    /// not reused while a call holds that caller.
    token: usize,
    session: Option<HeaderValue>,
    id: RequestId,
}

impl CallKey {
    fn new(visit: &Visit, head: &Parts, id: RequestId) -> Self {
        let session = head.headers.get(SESSION).cloned();
        Self { token: Arc::as_ptr(&visit.caller).addr(), session, id }
    }
}

/// As much of a message as sessions and cancellation need.
#[derive(Default, Deserialize)]
struct Outline<'a> {
    #[serde(borrow)]
    method: Cow<'a, str>,
    params: Option<Cancelled>,
}

#[derive(Deserialize)]
struct Cancelled {
    #[serde(rename = "requestId")]
    id: Option<RequestId>,
}

fn unauthorized() -> Response {
    let error = ErrorData::invalid_request("send an agent's token that is still valid", None);
    (StatusCode::UNAUTHORIZED, Json(ServerJsonRpcMessage::error(error, None))).into_response()
}

async fn message(State(endpoint): State<Arc<Endpoint>>, request: Request) -> Response {
    let (mut head, body) = request.into_parts();
    let Some(visit) = visit(&head) else { return unauthorized() };
    let Ok(bytes) = axum::body::to_bytes(body, MESSAGE_LIMIT).await else {
        return (StatusCode::PAYLOAD_TOO_LARGE, Json(wire::too_large())).into_response();
    };
    if let Some(call) = Call::read(&bytes) {
        let entered =
            endpoint.calls.enter(CallKey::new(&visit, &head, call.id.clone()), visit.clone());
        if let Some(revision) = direct::over_http(&head.headers, &call) {
            drop((head, bytes));
            let answer =
                direct::answer(&endpoint.catalogue.supervisor, &visit, call, revision, None);
            return Json(answer.await).into_response();
        }
        head.extensions.insert(Arc::new(entered));
    }
    let Outline { method, params } = serde_json::from_slice(&bytes).unwrap_or_default();
    if let ("notifications/cancelled", Some(Cancelled { id: Some(id) })) = (&*method, params) {
        endpoint.calls.cancel(&CallKey::new(&visit, &head, id));
    }
    head.extensions.insert(visit);
    let request = Request::from_parts(head, Body::from(bytes.clone()));
    let mut response = endpoint.protocol.handle(request).await;
    if method == "initialize" && response.status().is_success() {
        let session = HeaderValue::from_str(&session_id()).ok();
        response.headers_mut().extend(session.map(|session| (SESSION, session)));
    }
    response.into_response()
}

/// The stream on which revisions with a handshake hear that the tools have changed.
async fn changes(State(endpoint): State<Arc<Endpoint>>, head: Parts) -> Response {
    let Some(Visit { caller, cancel, .. }) = visit(&head) else { return unauthorized() };
    let newest = ProtocolVersion::LATEST_WITH_INITIALIZE;
    if head
        .headers
        .get(REVISION)
        .is_some_and(|revision| revision.as_bytes() > newest.as_str().as_bytes())
    {
        return (StatusCode::METHOD_NOT_ALLOWED, [(http::header::ALLOW, "POST")]).into_response();
    }
    let events = endpoint.catalogue.changes(caller.agent.clone()).map(|()| {
        let changed =
            ServerNotification::ToolListChangedNotification(ToolListChangedNotification::default());
        let event = Event::default().json_data(ServerJsonRpcMessage::notification(changed));
        Ok::<_, Infallible>(event.unwrap_or_default())
    });
    let events = events.take_until(cancel.cancelled_owned());
    Sse::new(events).keep_alive(KeepAlive::default()).into_response()
}

#[cfg(test)]
mod tests {
    use belay_supervisor::Options;
    use tower_service::Service;

    use super::*;

    #[tokio::test]
    async fn a_request_is_refused_without_a_caller_or_once_its_token_has_ended() {
        let folder = tempfile::tempdir().unwrap();
        let config = folder.path().join("belay.toml");
        std::fs::write(&config, "name = 'acme'\nagents.bot = { tools = [] }").unwrap();
        let state = belay_supervisor::State::at(folder.path().join("state")).unwrap();
        let mut service =
            http_service::<()>(Supervisor::open(&state, &config, Options::default()).unwrap());
        let (caller, ended) = (Arc::new(Caller::new("bot")), CancellationToken::new());
        ended.cancel();
        for method in ["GET", "POST"] {
            let request = || {
                let request = Request::builder().method(method).header("host", "localhost");
                request
                    .header("content-type", "application/json")
                    .header("accept", "application/json, text/event-stream")
            };
            let known = || request().extension(caller.clone());
            for (request, status) in
                [(request(), 401), (known().extension(ended.clone()), 401), (known(), 200)]
            {
                let ping = Body::from(r#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#);
                assert_eq!(
                    service.call(request.body(ping).unwrap()).await.unwrap().status(),
                    status
                );
            }
        }
    }
}
