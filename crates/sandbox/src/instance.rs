//! The life of one instance: a store, one call, and what is left afterwards.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use parking_lot::Mutex;
use serde_json::Value;
use wasmtime::component::{Func, ResourceTableError, Val};
use wasmtime::{PoolConcurrencyLimitError, Store, Trap};
use wasmtime_wasi_http::FieldMapError;

use crate::call::MIB;
use crate::compile::Target;
use crate::control::Control;
use crate::http::MAX_HEADER_BYTES;
use crate::plugin::Entry;
use crate::replay::Player;
use crate::schedule::{Job, Outcome, Scheduler};
use crate::store::{Seat, TICKS_BEFORE_FIRST_YIELD, new_store};
use crate::text::explain;
use crate::ticker::TICK;
use crate::wasi::{Console, Exit, Guest, Kept};
use crate::{Arguments, Call, Failure, Finished, Limit, Limits, Prepared, json};

/// The same allowance covers a result and what a guest passes to one host function, such as a write.
const LEAST_TRANSFER: u64 = 16 * MIB;

pub(crate) async fn call(scheduler: &Arc<Scheduler>, call: Call) -> Finished {
    let Call { prepared, function, arguments, grants, limits, stage, replay, host, cancel } = call;
    let replay = replay.unwrap_or_default();
    let Some(target) = prepared.targets.get(function).map(Arc::clone) else {
        let result = Err(Failure::Unavailable(format!("the plugin has no function {function}")));
        return Finished { result, stage, replay, output: Default::default() };
    };
    let control = Arc::new(Control::new(limits.time, cancel));
    let is_command = matches!(target.entry, Entry::Command);
    let console = if is_command {
        Console::for_command(&arguments, limits.output)
    } else {
        Console::default()
    };
    let kept =
        Arc::new(Mutex::new(Kept { stage, player: Player::new(replay, control.started), console }));
    let guest = Guest::new(
        Arc::clone(&control),
        Arc::clone(&kept),
        Arc::clone(scheduler),
        host,
        grants,
        limits,
    );
    let job = Job {
        control: Arc::clone(&control),
        ticker: Arc::clone(&prepared.ticker),
        slow: Some(Arc::clone(&target.slow)),
        future: Box::pin(run(guest, prepared, target, arguments)),
    };
    let outcome = scheduler.run(job).await;

    #[expect(
        clippy::expect_used,
        reason = "only the guest shares it, and the scheduler has dropped the guest"
    )]
    let Kept { stage, player, console } =
        Arc::into_inner(kept).expect("the guest is gone").into_inner();
    // A guest that was refused something may run on to a result before the next tick.
    let result = control.check().and(outcome);
    Finished { result, stage, replay: player.into_replay(), output: console.into_output() }
}

async fn run(
    guest: Guest,
    prepared: Arc<Prepared>,
    target: Arc<Target>,
    arguments: Arguments,
) -> Outcome {
    let (scheduler, limits) = (Arc::clone(&guest.scheduler), guest.limits);
    let _slots = scheduler
        .slots
        .acquire_many(prepared.slots)
        .await
        .map_err(|error| Failure::Unavailable(error.to_string()))?;
    let (mut store, ready) = match scheduler.standby.take(&prepared, target.index, &limits) {
        Some((store, function)) => (store, Some(function)),
        None => (new_store(&prepared, limits), None),
    };
    store.data_mut().occupy(guest);
    store.set_hostcall_fuel(saturate(transfer_allowance(&target.entry, &limits)));
    store.set_epoch_deadline(TICKS_BEFORE_FIRST_YIELD);

    let (parameters, returns) = match target.entry {
        Entry::Export { returns, .. } => (arguments.values(), returns),
        Entry::Command => (&[][..], true),
    };
    let mut returned = returns.then_some(Val::Bool(false));
    let called = async {
        let function = match ready {
            Some(function) => function,
            None => instantiate(&prepared, &target, &mut store).await?,
        };
        function.call_async(&mut store, parameters, returned.as_mut_slice()).await
    }
    .await;

    let outcome = match (&target.entry, called) {
        (Entry::Command, Ok(())) => command_outcome(
            store.data_mut().guest(),
            matches!(returned, Some(Val::Result(Err(_)))).into(),
        ),
        (Entry::Command, Err(error)) if let Some(&Exit(status)) = error.downcast_ref() => {
            command_outcome(store.data_mut().guest(), status)
        }
        (_, Err(error)) => return Err(classify(&error, &limits)),
        (_, Ok(())) => function_outcome(returned),
    };
    scheduler.standby.leave(prepared, target.index, store);
    match outcome {
        Ok(value) | Err(value) if !json::fits(&value, limits.output) => {
            Err(Failure::OverLimit(Limit::Output, limits.output))
        }
        Ok(value) => Ok(json::object([("result", value)])),
        Err(value) => Err(Failure::ToolError(value)),
    }
}

async fn instantiate(
    prepared: &Prepared,
    target: &Target,
    store: &mut Store<Seat>,
) -> wasmtime::Result<Func> {
    let started = Instant::now();
    let instance = prepared.instance.instantiate_async(&mut *store).await?;
    let can_start_early = !store.data().has_called_host() && started.elapsed() < TICK;
    prepared.can_start_early.store(can_start_early, Relaxed);
    let function = instance.get_func(store, target.index);
    function.ok_or_else(|| wasmtime::format_err!("the export is not a function"))
}

/// The host memory that one value from the guest may take. It is checked before the value is
/// copied, where the exact size of the JSON can only be checked after.
fn transfer_allowance(entry: &Entry, limits: &Limits) -> u64 {
    // An item of a list can be as short as `0,` in JSON, and is still a whole `Val` on the host.
    let expansion = match entry {
        Entry::Export { returns_list: true, .. } => size_of::<Val>() as u64 / 2,
        _ => 1,
    };
    let result = limits.output.saturating_mul(expansion).min(limits.memory);
    result.saturating_add(MIB).max(LEAST_TRANSFER)
}

fn function_outcome(returned: Option<Val>) -> Result<Value, Value> {
    let encode = |value: Option<Val>| match value {
        Some(Val::String(text)) => text.into(),
        value => value.as_ref().map_or(Value::Null, json::encode),
    };
    match returned {
        Some(Val::Result(Ok(value))) => Ok(encode(value.map(|value| *value))),
        Some(Val::Result(Err(value))) => Err(encode(value.map(|value| *value))),
        plain => Ok(encode(plain)),
    }
}

fn command_outcome(guest: &Guest, status: u8) -> Result<Value, Value> {
    let [stdout, stderr] = guest.kept.lock().console.printed();
    let value = json::object([
        ("stdout", stdout.into()),
        ("stderr", stderr.into()),
        ("exit-code", status.into()),
    ]);
    if status == 0 { Ok(value) } else { Err(value) }
}

fn classify(error: &wasmtime::Error, limits: &Limits) -> Failure {
    let cause = error.root_cause().to_string();
    // Wasmtime keeps the types of its fuel and handle errors to itself.
    if let Some(failure) = error.downcast_ref::<Failure>() {
        failure.clone()
    } else if cause.contains("fuel allocated for hostcalls has been exhausted") {
        Failure::OverLimit(Limit::Output, limits.output)
    } else if cause.contains("store handle limit exceeded")
        || matches!(error.downcast_ref(), Some(ResourceTableError::Full))
    {
        Failure::OverLimit(Limit::Handles, limits.handles)
    } else if error.is::<FieldMapError>() {
        Failure::OverLimit(Limit::Headers, MAX_HEADER_BYTES as u64)
    } else if !error.is::<Trap>() && is_host_fault(error) {
        Failure::Unavailable(explain(error))
    } else {
        Failure::Trapped(explain(cause.trim_start_matches("wasm trap: ")))
    }
}

fn is_host_fault(error: &wasmtime::Error) -> bool {
    error.is::<PoolConcurrencyLimitError>()
        || error.is::<wasmtime::OutOfMemory>()
        || error.is::<rustix::io::Errno>()
        || error.is::<std::io::Error>()
}

pub(crate) fn saturate(number: u64) -> usize {
    number.try_into().unwrap_or(usize::MAX)
}
