//! What a guest can import, and the state behind it.
//!
//! Wasmtime's `WasiCtx` seeds three generators and boxes a dozen parts, whether or not the guest
//! wants them. These hosts set up nothing until they are called.

mod cli;
mod clocks;
mod config;
mod file_streams;
mod file_types;
mod filesystem;
mod random;
mod tool;

use std::sync::{Arc, LazyLock};

use belay_files::Stage;
use parking_lot::Mutex;
use wasmtime::Engine;
use wasmtime::component::{HasSelf, Linker, ResourceTable};
use wasmtime_wasi::p2::bindings as wasi;
use wasmtime_wasi::sockets::{WasiSockets, WasiSocketsCtx, WasiSocketsCtxView};
use wasmtime_wasi_io::IoView;

use crate::control::Control;
use crate::http::{self, Outgoing};
use crate::instance::saturate;
use crate::replay::Player;
use crate::schedule::Scheduler;
use crate::store::Seat;
use crate::{Failure, Grants, Host, Limits};
pub(crate) use cli::{Console, Exit};

/// What a call brings to its store.
pub(crate) struct Guest {
    pub control: Arc<Control>,
    pub kept: Arc<Mutex<Kept>>,
    pub scheduler: Arc<Scheduler>,
    pub host: Arc<dyn Host>,
    pub limits: Limits,
    pub table: ResourceTable,
    pub outgoing: Option<Outgoing>,
    grants: Arc<Grants>,
    sockets: Option<WasiSocketsCtx>,
    lines_logged: u32,
}

/// What outlasts the store. The guest's streams reach it too.
pub(crate) struct Kept {
    pub stage: Stage,
    pub player: Player,
    pub console: Console,
}

impl Guest {
    pub(crate) fn new(
        control: Arc<Control>,
        kept: Arc<Mutex<Kept>>,
        scheduler: Arc<Scheduler>,
        host: Arc<dyn Host>,
        grants: Arc<Grants>,
        limits: Limits,
    ) -> Self {
        let mut table = ResourceTable::new();
        table.set_max_capacity(saturate(limits.handles));
        Self {
            control,
            kept,
            scheduler,
            host,
            limits,
            table,
            outgoing: None,
            grants,
            sockets: None,
            lines_logged: 0,
        }
    }

    pub(crate) fn runtime(&self) -> wasmtime::Result<tokio::runtime::Handle> {
        self.scheduler
            .runtime()
            .cloned()
            .map_err(|cause| self.control.fail(Failure::Unavailable(cause)))
    }

    /// Wasmtime's sockets with nothing allowed: no socket can be made, and no name looked up.
    fn sockets(&mut self) -> WasiSocketsCtxView<'_> {
        static DENY_ALL: LazyLock<WasiSocketsCtx> = LazyLock::new(WasiSocketsCtx::default);
        WasiSocketsCtxView {
            ctx: self.sockets.get_or_insert_with(|| DENY_ALL.clone()),
            table: &mut self.table,
        }
    }
}

impl Drop for Guest {
    /// This runs before the table is dropped. Dropping an unfinished request body looks like
    /// finishing it, so by then nothing may be left to send it.
    fn drop(&mut self) {
        self.control.close();
    }
}

impl IoView for Seat {
    fn table(&mut self) -> &mut ResourceTable {
        &mut self.guest().table
    }
}

/// Every interface is linked for every plugin, because toolchains import what their program never
/// uses. What was not granted is refused when it is called.
pub(crate) fn linker(engine: &Engine) -> wasmtime::Result<Linker<Seat>> {
    let mut linker = Linker::new(engine);
    macro_rules! link {
        ($data:ty, $get:expr; $($($part:ident)::+),+) => {
            $($($part)::+::add_to_linker::<Seat, $data>(&mut linker, $get)?;)+
        };
    }
    link!(HasSelf<Guest>, Seat::guest;
        wasi::cli::environment, wasi::cli::exit, wasi::cli::stdin, wasi::cli::stdout, wasi::cli::stderr,
        wasi::cli::terminal_input, wasi::cli::terminal_output,
        wasi::cli::terminal_stdin, wasi::cli::terminal_stdout, wasi::cli::terminal_stderr,
        wasi::clocks::monotonic_clock, wasi::clocks::wall_clock,
        wasi::filesystem::preopens, wasi::sync::filesystem::types,
        wasi::random::random, wasi::random::insecure, wasi::random::insecure_seed,
        tool::belay::tool::host
    );
    link!(WasiSockets, |seat| seat.guest().sockets();
        wasi::sockets::instance_network, wasi::sockets::ip_name_lookup,
        wasi::sockets::tcp, wasi::sockets::tcp_create_socket,
        wasi::sockets::udp, wasi::sockets::udp_create_socket
    );
    wasi::sockets::network::add_to_linker::<Seat, WasiSockets>(
        &mut linker,
        &Default::default(),
        |seat| seat.guest().sockets(),
    )?;
    wasmtime_wasi_io::add_to_linker_async(&mut linker)?;
    config::link(&mut linker)?;
    http::link(&mut linker)?;
    Ok(linker)
}
