//! `status` lists the servers that run now.

use serde_json::Value;
use testkit::world::Pastime;
use testkit::{Fault, Rig, World, wait_until};

use crate::{onlooker, repository_text, rig};

fn instances(rig: &Rig) -> Vec<Value> {
    rig.json("status")["instances"].as_array().unwrap().clone()
}

#[test]
fn it_shows_the_phase_and_what_was_given_up_without_secrets() {
    let server = rig(&World::default().fault(Fault::Gate(Pastime::Sleep)));
    let onlooker = onlooker(&server);
    assert_eq!((instances(&onlooker), onlooker.output("status")), (vec![], String::new()));
    let mut running = server.start("serve MODEL --api-key sesame-123");
    wait_until("it is loading", || instances(&onlooker).first().is_some_and(|instance| instance["phase"] == "weights"));
    server.write("gate", "");
    let ready = running.await_event("ready", 1);

    wait_until("it is serving", || instances(&onlooker)[0]["phase"] == "serving");
    let [instance] = &instances(&onlooker)[..] else { panic!("{}", onlooker.read("stdout")) };
    assert_eq!((&instance["model"], &instance["pid"]), (&"org/model".into(), &running.child.id().into()));
    assert_eq!((&instance["url"], &instance["changes"]), (&ready["url"], &ready["changes"]));
    assert_eq!(instance["served"]["context"], ready["context"]);
    let manual = repository_text("docs/commands.md");
    assert_eq!(instance.as_object().unwrap().keys().find(|field| !manual.contains(&format!("`{field}`"))), None);
    let text = onlooker.output("status");
    assert!(text.starts_with("org/model: serving at http://") && text.contains("gives up long prompts"), "{text}");
    assert!(!std::fs::read_to_string(&server.files("state/instances")[0]).unwrap().contains("sesame"));

    assert_eq!(running.stop(), 0);
    assert_eq!((instances(&onlooker).len(), server.files("state/instances").len()), (0, 0));
}

#[test]
fn a_killed_launcher_is_not_listed_and_the_next_clears_its_file() {
    let server = rig(&World::roomy());
    let onlooker = onlooker(&server);
    let running = server.serve("serve MODEL");
    wait_until("it is listed", || instances(&onlooker).len() == 1);
    drop(running);
    assert_eq!((instances(&onlooker).len(), server.files("state/instances").len()), (0, 1));
    let is_told = || onlooker.output("status").contains("vllm-ladder was killed");
    assert!(is_told());
    wait_until("its processes are gone", || server.processes().is_empty());
    server.output("find MODEL");
    assert_eq!((server.files("state/instances").len(), is_told()), (0, true));
}

#[test]
fn each_kind_of_ending_is_kept_until_it_is_forgotten() {
    let server = rig(&World::default());
    let onlooker = onlooker(&server);
    let last = || onlooker.json("status")["last"].take();
    for (options, code) in [("--ladder-vllm /nowhere/vllm", 127), ("--ladder-max-launches 1", 69)] {
        assert_eq!(server.run(&format!("serve MODEL {options}")), code);
        assert_eq!((last().as_array().unwrap().len(), &last()[0]["exit_code"]), (1, &code.into()));
    }
    let refusal = last()[0].take();
    assert_eq!((&refusal["cause"], &refusal["log"]), (&"kv_capacity".into(), &server.events("failed")[0]["log"]));
    assert!(onlooker.output("status").contains("with exit code 69 (kv_capacity): the limit of 1 launch"));

    let running = server.serve("serve MODEL");
    assert_eq!((last(), &instances(&onlooker)[0]["last_ending"]), (Value::Array(vec![]), &refusal));
    assert_eq!((running.stop(), &last()[0]["reason"]), (0, &"stopped: got SIGTERM".into()));
    onlooker.output("forget org/model");
    assert_eq!(last(), Value::Array(vec![]));
}
