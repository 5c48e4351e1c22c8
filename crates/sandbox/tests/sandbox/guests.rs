//! Components that no toolchain would make.

/// A component with one core module, whose function `f` is exported with no parameters and a `u32` result.
pub fn core(fields: &str, body: &str) -> String {
    format!(
        r#"(component
            (core module $m {fields} (func (export "f") (result i32) {body}))
            (core instance $i (instantiate $m))
            (func (export "f") (result u32) (canon lift (core func $i "f"))))"#
    )
}

pub fn constant(number: u32) -> String {
    core("", &format!("i32.const {number}"))
}

/// A component with these interfaces, each of which has these functions.
pub fn interfaces(exports: &[(&str, &[&str])]) -> String {
    let mut text = String::from(
        r#"(component
            (core module $m (func (export "f")))
            (core instance $i (instantiate $m))
            (func $f (canon lift (core func $i "f")))"#,
    );
    for (index, (interface, functions)) in exports.iter().enumerate() {
        let functions: String =
            functions.iter().map(|name| format!(r#"(export "{name}" (func $f))"#)).collect();
        text += &match *interface {
            "" => functions,
            name => format!(
                r#"(instance $n{index} {functions}) (export "{name}" (instance $n{index}))"#
            ),
        };
    }
    text + ")"
}

/// `f` takes a type that is `levels` deep, with `width` copies of each level in the next.
pub fn nested_type(levels: usize, width: usize) -> String {
    let types: String = (0..levels)
        .map(|level| {
            format!("(type $t{} (tuple {}))", level + 1, format!("$t{level} ").repeat(width))
        })
        .collect();
    format!(
        r#"(component
            (core module $m (memory (export "memory") 1) (func (export "f") (param i32 i32))
                (func (export "realloc") (param i32 i32 i32 i32) (result i32) i32.const 0))
            (core instance $i (instantiate $m))
            (type $t0 u8) {types}
            (func (export "f") (param "value" (list $t{levels}))
                (canon lift (core func $i "f") (memory (core memory $i "memory")) (realloc (core func $i "realloc")))))"#
    )
}

/// Returns a list of 65,535 strings that are all the same 8 MiB: 512 GiB, from 9 MiB of memory.
pub const ALIASED_RESULT: &str = r#"(component
    (core module $m (memory (export "memory") 144)
        (func (export "f") (result i32) (local $at i32)
            (loop $fill
                (local.set $at (i32.add (local.get $at) (i32.const 8)))
                (i32.store (local.get $at) (i32.const 0x100000))
                (i32.store offset=4 (local.get $at) (i32.const 0x800000))
                (br_if $fill (i32.lt_u (local.get $at) (i32.const 0x7fff8))))
            (i32.store (i32.const 0) (i32.const 8))
            (i32.store (i32.const 4) (i32.const 0xffff))
            i32.const 0))
    (core instance $i (instantiate $m))
    (func (export "f") (result (list string)) (canon lift (core func $i "f") (memory (core memory $i "memory")))))"#;

/// Makes handles to a resource of its own for ever. No host table sees them.
pub const OWN_HANDLES: &str = r#"(component
    (type $r (resource (rep i32)))
    (core func $new (canon resource.new $r))
    (core module $m (import "" "new" (func $new (param i32) (result i32)))
        (func (export "f") (loop $again (drop (call $new (i32.const 0))) (br $again))))
    (core instance $i (instantiate $m (with "" (instance (export "new" (func $new))))))
    (func (export "f") (canon lift (core func $i "f"))))"#;

/// `f` appends a header 40,000 times. `method(length)` tells whether a method of that length can be set.
pub const HTTP_HOARDER: &str = r#"(component
    (import "wasi:http/types@0.2.0" (instance $http
        (export "fields" (type $fields (sub resource)))
        (export "outgoing-request" (type $request (sub resource)))
        (type $error' (variant (case "invalid-syntax") (case "forbidden") (case "immutable")))
        (export "header-error" (type $error (eq $error')))
        (type $method' (variant (case "get") (case "head") (case "post") (case "put") (case "delete")
            (case "connect") (case "options") (case "trace") (case "patch") (case "other" string)))
        (export "method" (type $method (eq $method')))
        (export "[constructor]fields" (func (result (own $fields))))
        (export "[method]fields.append" (func (param "self" (borrow $fields)) (param "name" string)
            (param "value" (list u8)) (result (result (error $error)))))
        (export "[constructor]outgoing-request" (func (param "headers" (own $fields)) (result (own $request))))
        (export "[method]outgoing-request.set-method" (func (param "self" (borrow $request))
            (param "method" $method) (result (result))))))
    (core module $memory (memory (export "memory") 32))
    (core instance $memory (instantiate $memory))
    (alias core export $memory "memory" (core memory $heap))
    (core func $fields (canon lower (func $http "[constructor]fields")))
    (core func $append (canon lower (func $http "[method]fields.append") (memory $heap)))
    (core func $request (canon lower (func $http "[constructor]outgoing-request")))
    (core func $method (canon lower (func $http "[method]outgoing-request.set-method") (memory $heap)))
    (core module $m
        (import "" "memory" (memory 32))
        (import "" "fields" (func $fields (result i32)))
        (import "" "append" (func $append (param i32 i32 i32 i32 i32 i32)))
        (import "" "request" (func $request (param i32) (result i32)))
        (import "" "method" (func $method (param i32 i32 i32 i32) (result i32)))
        (func (export "f") (local $headers i32) (local $count i32)
            (i32.store8 (i32.const 0) (i32.const 97))
            (local.set $headers (call $fields))
            (loop $again
                (call $append (local.get $headers) (i32.const 0) (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8))
                (local.set $count (i32.add (local.get $count) (i32.const 1)))
                (br_if $again (i32.lt_u (local.get $count) (i32.const 40000)))))
        (func (export "method") (param $length i32) (result i32)
            (memory.fill (i32.const 0) (i32.const 65) (local.get $length))
            (i32.eqz (call $method (call $request (call $fields)) (i32.const 9) (i32.const 0) (local.get $length)))))
    (core instance $i (instantiate $m (with "" (instance (export "memory" (memory $heap))
        (export "fields" (func $fields)) (export "append" (func $append))
        (export "request" (func $request)) (export "method" (func $method))))))
    (func (export "f") (canon lift (core func $i "f")))
    (func (export "method") (param "length" u32) (result bool) (canon lift (core func $i "method"))))"#;

/// A WASI 0.1 module that exits with this status.
pub fn exiting_module(status: u8) -> String {
    format!(
        r#"(module (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
            (memory (export "memory") 1) (func (export "_start") (call $exit (i32.const {status}))))"#
    )
}

/// Both as a command and as the function `f`.
pub const EXITS_WITH_3: &str = r#"(component
    (import "wasi:cli/exit@0.2.12" (instance $cli (export "exit-with-code" (func (param "status-code" u8)))))
    (core func $exit (canon lower (func $cli "exit-with-code")))
    (core module $m (import "" "exit" (func $exit (param i32)))
        (func (export "f") (result i32) (call $exit (i32.const 3)) i32.const 0))
    (core instance $i (instantiate $m (with "" (instance (export "exit" (func $exit))))))
    (func $f (export "f") (result (result)) (canon lift (core func $i "f")))
    (instance $run (export "run" (func $f)))
    (export "wasi:cli/run@0.2.0" (instance $run)))"#;

/// `f` gives the random number that its start function drew.
pub const DRAWS_AT_START: &str = r#"(component
    (import "wasi:random/random@0.2.0" (instance $random (export "get-random-u64" (func (result u64)))))
    (core func $draw (canon lower (func $random "get-random-u64")))
    (core module $m (import "" "draw" (func $draw (result i64)))
        (global $drawn (mut i64) (i64.const 0))
        (func $start (global.set $drawn (call $draw))) (start $start)
        (func (export "f") (result i64) (global.get $drawn)))
    (core instance $i (instantiate $m (with "" (instance (export "draw" (func $draw))))))
    (func (export "f") (result u64) (canon lift (core func $i "f"))))"#;

/// `f(count, spin)` starts that many requests and finishes the body of none. Then it spins or returns.
/// The interfaces are those of the probe guest, to save spelling out their types.
pub fn unfinished_requests(authority: &str) -> Vec<u8> {
    let probe = &crate::support::PROBE;
    let import = |name| probe.imports().iter().find(|import| import.starts_with(name)).unwrap();
    let (types, handler) = (import("wasi:http/types"), import("wasi:http/outgoing-handler"));
    let length = authority.len();
    let mut module = wat::parse_str(format!(
        r#"(module
            (import "{types}" "[constructor]fields" (func $fields (result i32)))
            (import "{types}" "[constructor]outgoing-request" (func $request (param i32) (result i32)))
            (import "{types}" "[method]outgoing-request.set-authority" (func $authority (param i32 i32 i32 i32) (result i32)))
            (import "{types}" "[method]outgoing-request.set-path-with-query" (func $path (param i32 i32 i32 i32) (result i32)))
            (import "{types}" "[method]outgoing-request.body" (func $body (param i32 i32)))
            (import "{handler}" "handle" (func $handle (param i32 i32 i32 i32)))
            (memory (export "memory") 1) (data (i32.const 256) "/{authority}")
            (func (export "cabi_realloc") (param i32 i32 i32 i32) (result i32) i32.const 1024)
            (func (export "f") (param $count i32) (param $spin i32) (local $request i32)
                (loop $again
                    (local.set $request (call $request (call $fields)))
                    (drop (call $authority (local.get $request) (i32.const 1) (i32.const 257) (i32.const {length})))
                    (drop (call $path (local.get $request) (i32.const 1) (i32.const 256) (i32.const 1)))
                    (call $body (local.get $request) (i32.const 0))
                    (call $handle (local.get $request) (i32.const 0) (i32.const 0) (i32.const 0))
                    (br_if $again (local.tee $count (i32.sub (local.get $count) (i32.const 1)))))
                (loop $forever (br_if $forever (local.get $spin)))))"#
    ))
    .unwrap();
    let mut resolve = wit_component::decode(probe.bytes()).unwrap().resolve().clone();
    let wit = format!(
        "package a:b; world w {{ import {handler}; export f: func(count: u32, spin: bool); }}"
    );
    let package = resolve.push_str("w.wit", &wit).unwrap();
    let world = resolve.packages[package].worlds["w"];
    wit_component::embed_component_metadata(
        &mut module,
        &resolve,
        world,
        wit_component::StringEncoding::UTF8,
        false,
    )
    .unwrap();
    wit_component::ComponentEncoder::default().module(&module).unwrap().encode().unwrap()
}
