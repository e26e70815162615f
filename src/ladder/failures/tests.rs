use std::fs;

use super::*;
use crate::detect::{Detector, Stream};
use crate::testing::repository;

fn read(log: &[u8]) -> Diagnosis {
    let mut detector = Detector::saved(&[]);
    detector.feed(Stream::Stdout, log);
    detector.finish();
    detector.diagnosis()
}

#[test]
fn every_row_has_a_log() {
    let files = ["logs", "field-logs"].map(|folder| fs::read_dir(repository("tests/fixtures").join(folder)));
    let paths = files.into_iter().flat_map(Result::unwrap).map(|file| file.unwrap().path());
    let logs: Vec<_> =
        paths.filter(|path| path.extension().unwrap() == "log").map(|path| read(&fs::read(path).unwrap())).collect();
    let unseen = FAILURES.iter().filter(|failure| !logs.iter().any(|log| failure.is_in(log)));
    assert_eq!(unseen.map(|failure| failure.meaning).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn every_built_in_ladder_has_every_cure() {
    for name in ["default", "anything", "keep-accuracy", "keep-context", "keep-speed", "shared-gpu"] {
        let ladder = crate::testing::ladder(&fs::read_to_string(repository(&format!("configs/{name}.yaml"))).unwrap());
        assert_eq!(ladder.listed().map(|rung| rung.about.name).take(CURES.len()).collect::<Vec<_>>(), CURES, "{name}");
    }
}

#[test]
fn what_only_resembles_a_failure_calls_for_no_cure() {
    let cases = [
        (
            "huggingface_hub/utils/_http.py",
            "huggingface_hub.errors.GatedRepoError: 401 Client Error. Cannot access gated repo",
        ),
        ("huggingface_hub/file_download.py", "LocalEntryNotFoundError: outgoing traffic has been disabled"),
        ("vllm/distributed/kv_transfer/connector.py", "ConnectionError: the store refused the connection"),
        ("safetensors/torch.py", "PermissionError: [Errno 13] Permission denied: '/models/m/model.safetensors'"),
        ("torch/_inductor/compile_fx.py", "AssertionError: a first compilation failed"),
        ("flashinfer/decode.py", "RuntimeError: Ninja build failed."),
        ("vllm/envs.py", "ValueError: VLLM_PORT 'abc' must be a valid integer"),
    ];
    for (file, error) in cases {
        let log = read(format!("Traceback (most recent call last):\n  File \"/deep_gemm/site-packages/{file}\", line 1, in run_engine_core\n{error}\n").as_bytes());
        assert_eq!((log.cause, recognised(log).calls_for), (Cause::Other, [].into()), "{error}");
    }
}

#[test]
fn an_error_that_was_lived_through_calls_for_no_cure() {
    let log = "WARNING 01-01 00:00:00 [a.py:1] Traceback (most recent call last):
WARNING 01-01 00:00:00 [a.py:1]   File \"/x/deep_gemm/__init__.py\", line 1, in load
WARNING 01-01 00:00:00 [a.py:1] ImportError: DeepGEMM is not installed
ERROR 01-01 00:00:00 [a.py:1] Traceback (most recent call last):
ERROR 01-01 00:00:00 [a.py:1]   File \"/x/core.py\", line 1, in run_engine_core
ERROR 01-01 00:00:00 [a.py:1] KeyError: 'rope_type'";
    assert_eq!(recognised(read(log.as_bytes())).calls_for, [].into());
}

#[test]
fn a_stored_diagnosis_still_calls_for_its_cure() {
    let log = read(&fs::read(repository("tests/fixtures/field-logs/other--deepgemm-assertion.log")).unwrap());
    let stored: Diagnosis = serde_json::from_value(serde_json::json!(recognised(log))).unwrap();
    assert!(cured_by("no_deep_gemm").unwrap().is_in(&stored));
}
