//! The console, in headless Chromium. `console.js` does the clicking.

use std::process::Command;

use belay_testkit::{Mock, Ran, in_repo, on_path, respond, skip};
use serde_json::json;

use crate::served::{Served, shop};

const MARKUP: &str = r#"<img src=x onerror="document.title='run'"><b id="planted">bold</b>"#;

#[test]
fn two_operators_approve_a_refund_see_markup_as_text_then_kill_roll_back_and_merge() {
    let has_playwright = in_repo("tests/serve/node_modules/playwright-core").exists();
    let Some(chromium) = on_path("chromium").filter(|_| has_playwright) else {
        return skip("the console in a browser", "chromium and playwright-core");
    };
    let mock = Mock::new(|request, stream| {
        respond(stream, 200, if request.method == "GET" { MARKUP } else { r#"{"id":"re_1"}"# })
    });
    let world = shop(&mock);
    let site = "[plugins.site]\nsource = \"builtin:files\"\nprofile = \"site.toml\"\n";
    let config = world.read("belay.toml").unwrap().replace("\"shop_*\"", "\"shop_*\", \"site_*\"");
    world.write("belay.toml", config + site);
    world.write(
        "site.toml",
        "[[mounts]]\nhost = \"site\"\naccess = \"write\"\nreview = \"merge\"\n",
    );
    world.write("site/index.html", "old\n");
    let served = Served::start(world, &[]);
    served.world.write("work/notes.md", "# Notes\n");
    let operator = |name, roles| {
        let added = served.operator(name, roles);
        json!({ "key": added.key, "totp": added.totp })
    };
    let setting = json!({
        "chromium": chromium,
        "url": served.url,
        "token": served.token("support"),
        "first": operator("finance", "approve:financial"),
        "second": operator("on-call", "approve,stop"),
        "markup": MARKUP,
        "notes": served.world.path("work/notes.md"),
    });
    let mut node = Command::new("node");
    node.arg(in_repo("tests/serve/console.js")).env("SETTING", setting.to_string());
    Ran::from(node.output().unwrap()).ok();

    let sent: Vec<_> =
        mock.received().iter().map(|it| format!("{} {}", it.method, it.path)).collect();
    assert_eq!(sent, ["GET /tickets/7", "POST /refunds", "POST /refunds/re_1/cancel"]);
    assert_eq!(served.world.read("work/notes.md").as_deref(), Some("# Notes\n"));
    assert_eq!(served.world.read("site/index.html").as_deref(), Some(MARKUP));
    assert_eq!(served.world.records("discard").len(), 1);
    let effects = served.world.records("effect");
    assert!(effects.iter().any(|effect| effect["approvers"] == json!(["finance", "on-call"])));
    assert_eq!(served.world.records("stop")[0]["by"], "on-call");
}
