#![allow(dead_code, unused_imports)]
mod config;
mod detect;
mod exit;
mod json;
mod ladder;
mod shell;
mod sizing;
#[cfg(test)]
mod testing;
mod text;
mod vllm;
mod yaml;

pub fn main() -> std::process::ExitCode {
    std::process::ExitCode::SUCCESS
}
