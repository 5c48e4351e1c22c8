//! Outgoing `wasi:http`. Wasmtime holds the guest's objects; every request leaves through here.

mod address;
mod client;
mod connection;
mod exchange;
mod headers;
mod response;
mod scrub;

use std::sync::Arc;

use wasmtime::component::{Linker, Resource};
use wasmtime_wasi_http::p2::bindings::http::outgoing_handler;
use wasmtime_wasi_http::p2::bindings::http::types::{self, HostOutgoingRequest as _};
use wasmtime_wasi_http::{
    RequestOptions, WasiBody, WasiHttp, WasiHttpCtx, WasiHttpCtxView, WasiHttpHooks,
};

use crate::store::Seat;
use crate::wasi::Guest;
pub use client::{HttpClient, HttpOptions, HttpOptionsError, Proxy, Resolver};
use exchange::Caller;

/// The limit on one set of headers, of a request or a response.
pub(crate) const MAX_HEADER_BYTES: usize = 64 << 10;
/// Wasmtime buffers two chunks for each body that a guest holds, whether or not it is ever sent.
const BODY_CHUNK_BYTES: usize = 64 << 10;
/// Wasmtime keeps a request's method, authority and path at any length, for each handle.
const MAX_REQUEST_PART_BYTES: usize = 64 << 10;
/// The version that wasmtime links, and under which its functions are replaced.
const TYPES_INTERFACE: &str = "wasi:http/types@0.2.12";

/// A call's HTTP state, made when the guest first uses HTTP.
pub(crate) struct Outgoing {
    context: WasiHttpCtx,
    hooks: Hooks,
}

struct Hooks(Arc<Caller>);

type Boxed<T> = Box<dyn Future<Output = wasmtime_wasi_http::Result<T>> + Send>;

impl WasiHttpHooks for Hooks {
    fn send_request(
        &mut self,
        request: http::Request<WasiBody>,
        options: Option<RequestOptions>,
        _: Boxed<()>,
    ) -> Boxed<(http::Response<WasiBody>, Boxed<()>)> {
        let sending = exchange::start(&self.0, request, options.unwrap_or_default());
        // The response's body drives its own connection, so there is no background work to hand back.
        Box::new(async { Ok((sending.await?, Box::new(async { Ok(()) }) as Boxed<()>)) })
    }

    fn set_host_header(&mut self) -> bool {
        false
    }

    fn p2_outgoing_body_chunk_size(&mut self) -> usize {
        BODY_CHUNK_BYTES
    }
}

impl Guest {
    fn http(&mut self) -> WasiHttpCtxView<'_> {
        let outgoing = self.outgoing.take().unwrap_or_else(|| {
            let mut context = WasiHttpCtx::new();
            context.set_field_size_limit(MAX_HEADER_BYTES);
            Outgoing { context, hooks: Hooks(Arc::new(Caller::new(self))) }
        });
        let Outgoing { context, hooks } = self.outgoing.insert(outgoing);
        WasiHttpCtxView { hooks, table: &mut self.table, ctx: context }
    }
}

pub(crate) fn link(linker: &mut Linker<Seat>) -> wasmtime::Result<()> {
    types::add_to_linker::<Seat, WasiHttp>(linker, &Default::default(), |seat| {
        seat.guest().http()
    })?;
    let mut handler = linker.instance("wasi:http/outgoing-handler@0.2.12")?;
    handler.func_wrap("handle", |mut store, (request, options)| {
        let guest = store.data_mut().guest();
        // Wasmtime spawns the request on the current runtime, which must not be the caller's.
        let runtime = guest.runtime()?;
        let _inside = runtime.enter();
        Ok((match outgoing_handler::Host::handle(&mut guest.http(), request, options) {
            Ok(response) => Ok(response),
            Err(error) => Err(error.downcast()?),
        },))
    })?;
    bound_request_parts(linker.allow_shadowing(true))
}

fn bound_request_parts(linker: &mut Linker<Seat>) -> wasmtime::Result<()> {
    type Request = Resource<types::OutgoingRequest>;
    let too_long =
        |part: Option<&String>| part.is_some_and(|part| part.len() > MAX_REQUEST_PART_BYTES);
    let mut types = linker.instance(TYPES_INTERFACE)?;
    types.func_wrap(
        "[method]outgoing-request.set-method",
        move |mut store, (request, method): (Request, types::Method)| match &method {
            types::Method::Other(name) if too_long(Some(name)) => Ok((Err(()),)),
            _ => Ok((store.data_mut().guest().http().set_method(request, method)?,)),
        },
    )?;
    types.func_wrap(
        "[method]outgoing-request.set-authority",
        move |mut store, (request, authority): (Request, Option<String>)| {
            Ok((if too_long(authority.as_ref()) {
                Err(())
            } else {
                store.data_mut().guest().http().set_authority(request, authority)?
            },))
        },
    )?;
    types.func_wrap(
        "[method]outgoing-request.set-path-with-query",
        move |mut store, (request, path): (Request, Option<String>)| {
            Ok((if too_long(path.as_ref()) {
                Err(())
            } else {
                store.data_mut().guest().http().set_path_with_query(request, path)?
            },))
        },
    )
}
