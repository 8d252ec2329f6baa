fn main() -> std::process::ExitCode {
    cardinal::cli::main()
}
