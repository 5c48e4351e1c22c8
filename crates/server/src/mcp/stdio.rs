//! One client, on standard input and output.

use std::convert::Infallible;
use std::future::{pending, ready};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use belay_supervisor::{Caller, CancellationToken, Supervisor};
use rmcp::model::{
    ClientJsonRpcMessage, ClientNotification, ClientRequest, ProgressNotification, ProtocolVersion,
    RequestId, ServerJsonRpcMessage,
};
use rmcp::service::ServerInitializeError;
use rmcp::transport::Transport;
use rmcp::{RoleServer, ServiceExt};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::timeout;

use super::call::{self, Visit};
use super::cancel::Calls;
use super::direct::{self, Agreed};
use super::handler::Handler;
use super::outbox::{BACKLOG_LIMIT, Outbox};
use super::prompt;
use super::streams::{BUFFER, Input, Standard};
use super::tools::Catalogue;
use super::wire::{self, Call, MESSAGE_LIMIT, Rejection, Room};

/// How long calls get to end by themselves once input has ended, and replies to leave after that.
/// Clients commonly wait two seconds before they send a signal.
const GRACE: Duration = Duration::from_secs(1);

/// Serves one caller until its input ends or `stop` is cancelled. By the time this returns, every
/// call has been settled.
pub async fn serve_stdio(
    supervisor: Supervisor,
    caller: Arc<Caller>,
    stop: CancellationToken,
) -> io::Result<()> {
    let (stdin, stdout) = (Standard::of(io::stdin())?, Standard::of(io::stdout())?);
    let (outbox, room, ended) = (Arc::<Outbox>::default(), Room::new(), CancellationToken::new());
    let (closing, served) = (stop.child_token(), CancellationToken::new());
    let catalogue = Catalogue::new(supervisor, closing.clone());
    let lines = Lines {
        input: BufReader::with_capacity(BUFFER, stdin.input()?),
        line: Vec::new(),
        is_skipping: false,
        has_asked: false,
        outbox: outbox.clone(),
        room: room.clone(),
        ended: ended.clone(),
        closing: closing.clone(),
        catalogue: catalogue.clone(),
        caller: caller.clone(),
        agreed: Agreed::default(),
        direct: Calls::new(),
    };
    let mut writer =
        tokio::spawn(outbox.deliver(stdout.output()?, served.clone(), closing.clone()));

    let handler = Handler::local(catalogue, caller);
    let serving = async {
        let _closing = closing.drop_guard_ref();
        match handler.serve_with_ct(lines, closing.clone()).await {
            Ok(service) => service.waiting().await.map(drop).map_err(io::Error::other),
            Err(ServerInitializeError::Cancelled) => Ok(()),
            Err(error) => Err(io::Error::other(error)),
        }
    };
    let winding_down = closing.run_until_cancelled(async {
        ended.cancelled().await;
        // The end of a file of requests does not mean that nobody waits for the replies.
        let _ = timeout(if stdin.is_file() { Duration::MAX } else { GRACE }, room.emptied()).await;
        closing.cancel();
    });
    let (outcome, _) = tokio::join!(serving, winding_down);
    room.emptied().await;

    served.cancel();
    let patience = async {
        stop.cancelled().await;
        tokio::time::sleep(GRACE).await;
    };
    let written = tokio::select! {
        written = &mut writer => written?,
        () = patience => Ok(()),
    };
    writer.abort();
    let is_gone = |error: &io::Error| {
        matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset)
    };
    outcome.and(written.or_else(|error| if is_gone(&error) { Ok(()) } else { Err(error) }))
}

/// One message a line. Unlike rmcp's own transport, it bounds memory and outlives any bad line.
struct Lines {
    input: BufReader<Input>,
    line: Vec<u8>,
    /// The line is over the limit, and the rest of it is thrown away.
    is_skipping: bool,
    /// The server has sent a request, so a response makes sense.
    has_asked: bool,
    outbox: Arc<Outbox>,
    room: Room,
    ended: CancellationToken,
    closing: CancellationToken,
    catalogue: Arc<Catalogue>,
    caller: Arc<Caller>,
    agreed: Agreed,
    /// The calls that rmcp does not know of.
    direct: Arc<Calls<RequestId>>,
}

impl Lines {
    /// Reads up to the end of a line, and gives false at the end of input. Safe to cancel.
    async fn fill_line(&mut self) -> bool {
        loop {
            let read = self.input.fill_buf().await;
            let bytes = read
                .inspect_err(|error| tracing::warn!("input failed: {error}"))
                .unwrap_or_default();
            if bytes.is_empty() {
                return !self.line.is_empty();
            }
            let end = memchr::memchr(b'\n', bytes);
            let part = end.and_then(|end| bytes.get(..end)).unwrap_or(bytes);
            if !self.is_skipping && self.line.len() + part.len() > MESSAGE_LIMIT {
                self.outbox.push(&wire::too_large());
                (self.is_skipping, self.line) = (true, Vec::new());
            }
            if !self.is_skipping {
                self.line.extend_from_slice(part);
            }
            let used = part.len() + usize::from(end.is_some());
            self.input.consume(used);
            if end.is_some() {
                self.is_skipping = false;
                return true;
            }
        }
    }

    /// The line's message, if it is one for rmcp.
    fn message(&self) -> Result<Option<ClientJsonRpcMessage>, Rejection> {
        let line = self.line.trim_ascii();
        let line = line.trim_prefix("\u{feff}".as_bytes());
        wire::check(line)?;
        let mut message = match Call::read(line) {
            Some(call) => match self.agreed.for_call(&call) {
                Some(revision) if !prompt::is_set(&self.catalogue.supervisor, &self.caller) => {
                    return self.call_directly(call, revision).map(|()| None);
                }
                _ => call.into(),
            },
            None if line.is_empty() => return Ok(None),
            None => wire::decode(line)?,
        };
        match &mut message {
            ClientJsonRpcMessage::Request(it) => {
                if let ClientRequest::CallToolRequest(request) = &mut it.request {
                    request.extensions.insert(Arc::new(self.room.admit(&it.id, line.len())?));
                }
            }
            ClientJsonRpcMessage::Notification(it) => {
                if let ClientNotification::CancelledNotification(cancelled) = &it.notification {
                    cancelled.params.request_id.iter().for_each(|id| self.direct.cancel(id));
                }
            }
            _ if !self.has_asked => return Ok(None),
            _ => {}
        }
        Ok(Some(message))
    }

    fn call_directly(
        &self,
        call: Call,
        revision: &'static ProtocolVersion,
    ) -> Result<(), Rejection> {
        let places = self.room.admit(&call.id, self.line.len())?;
        let visit =
            Visit { caller: self.caller.clone(), cancel: self.closing.child_token(), trace: None };
        let entered = self.direct.enter(call.id.clone(), visit);
        let (catalogue, outbox, closing) =
            (self.catalogue.clone(), self.outbox.clone(), self.closing.clone());
        let progress = call.progress_token().map(|token| {
            let (outbox, cancel) = (outbox.clone(), entered.visit.cancel.clone());
            call::reporter(token, move |note| {
                if !cancel.is_cancelled() {
                    let note = ProgressNotification::new(note);
                    outbox.offer(&ServerJsonRpcMessage::notification(note.into()), BUFFER);
                }
            })
        });
        tokio::spawn(async move {
            let (entered, _places) = (entered, places);
            let answer =
                direct::answer(&catalogue.supervisor, &entered.visit, call, revision, progress)
                    .await;
            // A client that has cancelled a call must get no answer to it.
            if !entered.visit.cancel.is_cancelled() || closing.is_cancelled() {
                outbox.push(&answer);
            }
        });
        Ok(())
    }
}

impl Transport<RoleServer> for Lines {
    type Error = Infallible;

    fn send(
        &mut self,
        message: ServerJsonRpcMessage,
    ) -> impl Future<Output = Result<(), Infallible>> + Send + 'static {
        self.has_asked |= matches!(message, ServerJsonRpcMessage::Request(_));
        self.agreed.learn_from(&message);
        match message {
            ServerJsonRpcMessage::Notification(_) => self.outbox.offer(&message, BACKLOG_LIMIT),
            _ => self.outbox.push(&message),
        }
        ready(Ok(()))
    }

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        while !self.ended.is_cancelled() {
            // Lets the calls of a long burst run before the rest of it is taken in.
            tokio::task::coop::consume_budget().await;
            if self.input.buffer().is_empty() && self.room.taken() == 1 {
                // A lone call need not wait for a read that finds nothing.
                tokio::task::yield_now().await;
            }
            self.outbox.has_room().await;
            if !self.fill_line().await {
                self.ended.cancel();
            }
            let message = self.message();
            self.line.clear();
            self.line.shrink_to(BUFFER);
            match message {
                Ok(Some(message)) => return Some(message),
                Ok(None) => {}
                Err(rejection) => self.outbox.push(&rejection),
            }
        }
        // Told of the end, rmcp would drop the replies of calls that take longer than it waits.
        pending().await
    }

    async fn close(&mut self) -> Result<(), Infallible> {
        Ok(())
    }
}
