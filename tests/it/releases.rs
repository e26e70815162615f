//! Keeping up with vLLM's releases.

use std::fs;

use crate::repository;

const NEWEST: &str = include_str!("../../src/vllm/newest.txt").trim_ascii();

#[test]
fn the_newest_release_is_the_one_that_is_pinned() {
    let pins = fs::read_to_string(repository(&format!("tests/real_vllm/pins/{NEWEST}.txt"))).unwrap();
    assert!(pins.lines().any(|pin| pin == format!("vllm=={NEWEST}")));
}
