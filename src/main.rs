fn main() -> std::process::ExitCode {
    driftgate::main()
}
