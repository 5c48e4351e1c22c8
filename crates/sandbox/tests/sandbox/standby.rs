//! Instances that are made ahead of their calls must be as if made for them.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use belay_sandbox::{Capacity, Failure, Limit, Plugin, Sandbox};
use serde_json::{Value, json};

use crate::guests;
use crate::support::*;

/// Gives `first`, unless some of its state is left from another call.
fn counter(first: u32) -> Arc<Plugin> {
    wat(&guests::core(
        &format!(
            "(memory 2) (global $calls (mut i32) (i32.const 0))
             (func $start (i32.store (i32.const 8) (i32.const {first}))) (start $start)"
        ),
        "(i32.add (global.get $calls) (i32.load (i32.const 8)))
         (global.set $calls (i32.const 1000)) (i32.store (i32.const 8) (i32.const 2000))",
    ))
}

/// Makes a call, and then leaves the sandbox idle.
async fn call_and_rest(sandbox: &Sandbox, plugin: &Arc<Plugin>) -> Value {
    let finished = soon(sandbox.call(call_in(sandbox, plugin, "f", json!({})).await)).await;
    tokio::time::sleep(Duration::from_millis(2)).await;
    finished.result.unwrap()["result"].take()
}

#[tokio::test]
async fn more_plugins_than_can_stand_by_each_get_fresh_instances_of_their_own() {
    let sandbox = sandbox_with(Capacity { slots: 1, ..Capacity::default() });
    let plugins: Vec<_> = (0..40).map(counter).collect();
    for (first, plugin) in (0..).zip(&plugins).cycle().take(80) {
        for _ in 0..3 {
            assert_eq!(call_and_rest(&sandbox, plugin).await, first);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_crowd_of_calls_gets_fresh_instances_and_never_runs_the_pool_dry() {
    let sandbox = Arc::new(sandbox_with(Capacity { slots: 2, ..Capacity::default() }));
    let plugins = [counter(0), counter(1)];
    let callers = (0..4).zip(plugins.iter().cloned().cycle()).map(|(caller, plugin)| {
        let sandbox = sandbox.clone();
        tokio::spawn(async move {
            for _ in 0..500 {
                let finished = sandbox.call(call_in(&sandbox, &plugin, "f", json!({})).await).await;
                assert_eq!(finished.result, Ok(json!({ "result": caller % 2 })));
            }
        })
    });
    soon(futures::future::try_join_all(callers)).await.unwrap();
}

#[tokio::test]
async fn an_instance_made_after_one_function_serves_another() {
    let sandbox = sandbox_with(Capacity::default());
    let plugin = wat(r#"(component
        (core module $m
            (func (export "f") (result i32) i32.const 1) (func (export "g") (result i32) i32.const 2))
        (core instance $i (instantiate $m))
        (func (export "f") (result u32) (canon lift (core func $i "f")))
        (func (export "g") (result u32) (canon lift (core func $i "g"))))"#);
    for _ in 0..5 {
        assert_eq!(call_and_rest(&sandbox, &plugin).await, 1);
    }
    let other = sandbox.call(call_in(&sandbox, &plugin, "g", json!({})).await).await;
    assert_eq!(other.result, Ok(json!({ "result": 2 })));
}

#[tokio::test]
async fn an_instance_made_under_looser_limits_serves_no_call_with_tighter_ones() {
    let (sandbox, plugin) = (sandbox_with(Capacity::default()), counter(7));
    for _ in 0..5 {
        call_and_rest(&sandbox, &plugin).await;
    }
    let call = limited(call_in(&sandbox, &plugin, "f", json!({})).await, |it| it.memory = 1 << 16);
    assert_eq!(sandbox.call(call).await.result, Err(Failure::OverLimit(Limit::Memory, 1 << 16)));
}

#[tokio::test]
async fn an_instance_made_with_room_for_more_handles_serves_no_call_with_less() {
    let sandbox = sandbox_with(Capacity::default());
    let plugin = wat(r#"(component
        (type $r (resource (rep i32))) (core func $new (canon resource.new $r))
        (core module $m (import "" "new" (func $new (param i32) (result i32)))
            (func (export "f") (drop (call $new (i32.const 0))) (drop (call $new (i32.const 0)))))
        (core instance $i (instantiate $m (with "" (instance (export "new" (func $new))))))
        (func (export "f") (canon lift (core func $i "f"))))"#);
    for _ in 0..5 {
        call_and_rest(&sandbox, &plugin).await;
    }
    let call = limited(call_in(&sandbox, &plugin, "f", json!({})).await, |it| it.handles = 1);
    assert_eq!(sandbox.call(call).await.result, Err(Failure::OverLimit(Limit::Handles, 1)));
}

#[tokio::test]
async fn a_start_function_that_calls_the_host_runs_within_its_own_call() {
    // Run early, it would find no call and panic, in a task whose failure nothing else shows.
    thread_local!(static HAS_PANICKED: Cell<bool> = const { Cell::new(false) });
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        HAS_PANICKED.set(true);
        report(panic);
    }));
    let (sandbox, plugin) = (sandbox_with(Capacity::default()), wat(guests::DRAWS_AT_START));
    let call = async || call_in(&sandbox, &plugin, "f", json!({})).await;
    let first = sandbox.call(call().await).await;
    for _ in 0..5 {
        assert_ne!(
            call_and_rest(&sandbox, &plugin).await,
            first.result.as_ref().unwrap()["result"]
        );
    }
    let again = belay_sandbox::Call { replay: Some(first.replay), ..call().await };
    assert_eq!(sandbox.call(again).await.result, first.result);
    assert!(!HAS_PANICKED.get());
}
