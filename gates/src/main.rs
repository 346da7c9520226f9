fn main() -> std::process::ExitCode {
    proofmark::main()
}
