use belay_testkit::{Mock, guests, world};
use serde_json::json;

use crate::{script, write};

#[test]
fn with_no_grant_there_are_no_files_network_or_environment() {
    let (mut world, mock) = (world!(), Mock::answering("reached"));
    world.env.push(("SECRET".into(), "hunter2".into()));
    world.write("probe.wasm", guests::PROBE);
    world.write("work/a", "private");
    let run =
        |step| world.run(["run", "probe.wasm", "script", &script(&[step]).to_string(), "--json"]);
    run(("read", json!(world.path("work/a")))).exits(3).refused("blocked");
    run(("list", json!("/"))).refused("blocked");
    run(("request", json!({ "method": "GET", "url": mock.url("/") }))).refused("blocked");
    run(("connect", json!(mock.address.to_string()))).refused("tool-error");
    assert!(!run(("env", json!("SECRET"))).stdout.contains("hunter2"));
    assert!(mock.received().is_empty());
}

#[test]
fn a_refused_write_is_an_error_and_the_operator_is_told_what_would_grant_it() {
    let world = world!();
    world.write("work/a", "before");
    let args = json!({ "path": "a", "content": "after" }).to_string();
    world
        .run(["run", "builtin:files", "write-file", &args, "--read", "work"])
        .exits(3)
        .says("read-only")
        .says("access = \"write\"");
    assert_eq!(world.read("work/a").unwrap(), "before");
    world.run(["log"]).ok().says("access = \"write\"");
    world
        .run(["run", "builtin:files", "write-file", &args, "--write", "work"])
        .ok()
        .says("belay rollback --run");
    assert_eq!(world.read("work/a").unwrap(), "after");
}

#[test]
fn the_grant_that_is_suggested_is_a_real_folder_and_never_the_root() {
    let world = world!();
    world.write("rogue.wasm", belay_testkit::guests::ROGUE);
    let snoop = |path: &str| {
        let args = json!({ "path": path }).to_string();
        world
            .run(["run", "rogue.wasm", "snoop", &args, "--read", "work"])
            .exits(3)
            .says("outside the mounts")
    };
    snoop("../a").says(&format!("host = {:?}", world.root));
    let ungranted = world.run(["run", "rogue.wasm", "tidy"]).exits(3);
    assert!(!ungranted.stderr.contains("[[mounts]]"), "{ungranted:?}");
    for path in ["/a", "/no such folder/a", &format!("{}a", "../".repeat(30))] {
        assert!(!snoop(path).stderr.contains("[[mounts]]"), "{path}");
    }
}

#[test]
fn no_tool_reaches_belays_own_files_even_with_their_folder_mounted() {
    let world = world!().standard("");
    let above = world.root.parent().unwrap().to_owned();
    world.write(
        "work.toml",
        format!("[[mounts]]\nhost = {above:?}\naccess = \"write\"\nallow = [\"**\"]\n"),
    );
    let world = world.at_tier("bot", "T2");
    let own = [
        world.path("belay.toml"),
        world.path("work.toml"),
        world.path("probe.wasm"),
        world.state.join("deployments/acme/ledger.db"),
    ];
    let before = own.clone().map(|path| std::fs::read(path).unwrap());
    for path in own.iter().map(|path| path.to_str().unwrap()) {
        for step in [
            ("read", json!(path)),
            write(path, "x"),
            ("delete", json!(path)),
            ("rename", json!({ "from": path, "to": world.path("moved") })),
        ] {
            let args = script(&[step]);
            world.call("bot", "probe_script", args.clone()).refused("blocked");
            // Nor may a plugin that the operator tries out reach another deployment's.
            world
                .run([
                    "run",
                    "probe.wasm",
                    "script",
                    &args.to_string(),
                    "--write",
                    above.to_str().unwrap(),
                    "--json",
                ])
                .refused("blocked");
        }
    }
    for made in ["work/belay.toml", "../é state/stops/everything"] {
        world
            .call("bot", "probe_script", script(&[write(world.path(made).to_str().unwrap(), "x")]))
            .refused("blocked");
    }
    assert_eq!(
        own[..3].iter().map(|path| std::fs::read(path).unwrap()).collect::<Vec<_>>(),
        before[..3]
    );
    world
        .call("bot", "probe_script", script(&[write(world.path("work/a").to_str().unwrap(), "x")]))
        .ok();
}

#[test]
fn another_deployments_files_are_masked_from_the_next_call_of_a_running_server() {
    let world = world!().standard("");
    let mut client = world.mcp(&["bot"]);
    // Each name is first a new deployment, and then one that gains a profile. There are several
    // rounds, since the upkeep might notice any one of them in time.
    for (round, name) in ["one", "one", "two", "two", "three", "three"].into_iter().enumerate() {
        let (profile, config) = (format!("{round}.toml"), format!("work/{name}.toml"));
        let plugin = format!("source = 'builtin:files'\nprofile = '{profile}'\n");
        world.write(&format!("work/{profile}"), "");
        world.write(&config, format!("name = '{name}'\n[plugins.files]\n{plugin}"));
        let read = json!({ "path": profile });
        client.call("files_read-file", read.clone()).unwrap();
        world.run(["check", "--config", &config]).ok();
        assert_eq!(client.call("files_read-file", read).unwrap_err()["code"], "blocked");
    }
}

#[test]
fn a_revoked_grant_and_a_broken_config_bind_the_next_call_of_a_running_server() {
    let world = world!().standard("");
    world.write("work/a", "text");
    let (mut client, read) = (world.mcp(&["bot"]), json!({ "path": "/work/a" }));
    assert_eq!(client.call("files_read-file", read.clone()).unwrap(), "text");
    let (profile, config) = (world.read("work.toml").unwrap(), world.read("belay.toml").unwrap());
    world.write("work.toml", "");
    assert_eq!(client.call("files_read-file", read.clone()).unwrap_err()["code"], "blocked");
    world.write("work.toml", profile);
    world.write("belay.toml", format!("{config}oops"));
    let refusal = client.call("files_read-file", read.clone()).unwrap_err();
    assert_eq!(refusal["code"], "unavailable");
    assert!(!refusal.to_string().contains("belay.toml"), "{refusal}");
    world.write("belay.toml", config);
    assert_eq!(client.call("files_read-file", read).unwrap(), "text");
}

#[test]
fn another_config_cannot_take_a_deployments_name_and_tier() {
    let world = world!().standard("").at_tier("bot", "T2");
    std::fs::rename(world.path("belay.toml"), world.path("other.toml")).unwrap();
    world
        .run(["call", "bot", "probe_echo", r#"{"text":""}"#, "--config", "other.toml"])
        .exits(2)
        .says("belongs to the deployment of");
    world.run(["check", "--moved", "--config", "other.toml"]).ok().says("bot at T2");
}

#[test]
fn a_pinned_plugin_that_was_swapped_does_not_run() {
    let world = world!();
    world.write("tool.wasm", guests::ECHO);
    world.run(["init", "tool.wasm"]).ok();
    world.write("tool.wasm", guests::PROBE);
    world
        .call("assistant", "tool_echo", json!({ "text": "" }))
        .exits(2)
        .says("has changed since it was pinned");
}
