fn main() -> std::process::ExitCode {
    vllm_ladder::main()
}
