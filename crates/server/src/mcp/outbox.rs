//! Messages on their way to a client on stdio. Those that are ready together leave in one write.

use std::io;
use std::sync::Arc;

use belay_supervisor::CancellationToken;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::io::AsyncWriteExt;
use tokio::sync::Notify;

use super::streams::{BUFFER, Output};

/// While a client leaves this much unread, no more of its requests are taken.
pub(super) const BACKLOG_LIMIT: usize = 16 << 20;

#[derive(Default)]
pub(super) struct Outbox {
    bytes: Mutex<Vec<u8>>,
    filled: Notify,
    taken: Notify,
}

impl Outbox {
    pub fn push(&self, message: &impl Serialize) {
        let mut bytes = self.bytes.lock();
        let start = bytes.len();
        match serde_json::to_writer(&mut *bytes, message) {
            Ok(()) => bytes.push(b'\n'),
            Err(error) => {
                bytes.truncate(start);
                tracing::error!("a message could not be written: {error}");
            }
        }
        self.filled.notify_one();
    }

    /// Leaves the message out if more than `backlog` bytes wait. A plugin could report progress
    /// without end to a client that does not read.
    pub fn offer(&self, message: &impl Serialize, backlog: usize) {
        if self.waiting() <= backlog {
            self.push(message);
        }
    }

    fn waiting(&self) -> usize {
        self.bytes.lock().len()
    }

    pub async fn has_room(&self) {
        while self.waiting() > BACKLOG_LIMIT {
            self.taken.notified().await;
        }
    }

    /// Writes until all is `served`. If the client cannot be written to, it starts the `closing`.
    pub async fn deliver(
        self: Arc<Self>,
        mut output: Output,
        served: CancellationToken,
        closing: CancellationToken,
    ) -> io::Result<()> {
        let _closing = closing.drop_guard();
        let (mut batch, mut served) = (Vec::new(), std::pin::pin!(served.cancelled()));
        loop {
            std::mem::swap(&mut batch, &mut *self.bytes.lock());
            if batch.is_empty() {
                tokio::select! {
                    biased;
                    () = self.filled.notified() => continue,
                    () = &mut served => return Ok(()),
                }
            }
            self.taken.notify_one();
            output.write_all(&batch).await?;
            output.flush().await?;
            batch.clear();
            batch.shrink_to(BUFFER);
        }
    }
}
