fn main() -> std::process::ExitCode {
    proofmark_engine::main()
}
