//! vLLM behind another program, which may choose its GPU, folder, port and release.

use std::net::TcpListener;

use testkit::world::Model;
use testkit::{Rig, World};

use crate::{informed, rig};

const WRAPPED: &str = "MODEL --ladder-vllm ./wrapper";

fn wrapped(rig: Rig, script: &str) -> Rig {
    rig.script("wrapper", script);
    rig
}

#[test]
fn nothing_is_cut_or_refused_on_what_we_think_the_wrapper_does() {
    // The model in our own cache could never fit the card that we see.
    let rig = wrapped(informed(&World::default().with(|world| world.model = Model::billions(70))), "exec vllm \"$@\"");
    rig.change_world(&World::default());
    rig.output(&format!("find {WRAPPED} --max-model-len 4096 --ladder-host-memory 8"));
    assert_eq!(rig.launches(), ["--max-model-len 4096"]);
    assert_eq!(rig.json(&format!("plan {WRAPPED}"))["verdict"], "unknown");
}

#[test]
fn the_server_is_found_on_the_port_that_the_wrapper_gives_it() {
    let rig = rig(&World::roomy());
    rig.script("wrapper", &format!("vllm \"$@\" --port {} --api-key sesame-123", rig.port));
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    taken.set_nonblocking(true).unwrap();
    rig.output(&format!("find {WRAPPED} --port {}", taken.local_addr().unwrap().port()));
    assert_eq!(rig.events("ready")[0]["url"], format!("http://127.0.0.1:{}", rig.port));
    rig.assert_told("proved with a request");
    assert!(taken.accept().is_err());
}

#[test]
fn the_server_behind_a_script_gets_the_signal_and_its_time_to_drain() {
    let rig = wrapped(rig(&World::roomy()), "vllm \"$@\" --shutdown-timeout 1\necho done > cleaned");
    assert_eq!(rig.serve(&format!("serve {WRAPPED} --ladder-stop-timeout 900ms")).stop(), 0);
    assert_eq!((rig.journal("signal").len(), rig.journal("drained").len()), (1, 1));
    assert_eq!(rig.read("cleaned"), "done\n");
}

#[test]
fn a_folder_or_an_environment_may_be_called_docker() {
    let rig = rig(&World::roomy());
    rig.write("docker/vllm.yaml", "max-num-seqs: 64");
    let find =
        |wrapper: &str| rig.spawn(rig.command("find MODEL --config vllm.yaml --ladder-vllm").arg(wrapper)).wait();
    assert_eq!(find("env -C docker vllm"), 0, "{}", rig.told());
    assert_eq!([find("sudo -E docker run image"), find("sh -c 'ssh host vllm'")], [2, 2]);
}

#[test]
fn a_cut_lapses_when_the_log_shows_another_release() {
    let rig = wrapped(rig(&World::default()), "exec vllm \"$@\"");
    let line = format!("find {WRAPPED} --max-model-len 42000");
    rig.output(&line);
    rig.change_world(&World::default().with(|world| world.version = "0.35.0".into()));
    // The server may be up before its log is read, and then it takes the next boot.
    rig.output(&line);
    rig.output(&line);
    assert_eq!(rig.launches(), ["--max-model-len 42000"], "{}", rig.told());
}

#[test]
fn a_variable_in_front_of_the_named_vllm_is_set_and_kept_secret() {
    let rig = crate::rig(&World::roomy());
    rig.script("check", "[ \"$HF_TOKEN\" = hf_sesame0123456789 ] && exec vllm \"$@\"");
    let mut command = rig.command("find MODEL");
    assert_eq!(rig.spawn(command.args(["--ladder-vllm", "HF_TOKEN=hf_sesame0123456789 ./check"])).wait(), 0);
    assert!(!(rig.told() + &rig.read("stdout")).contains("sesame"));
}
